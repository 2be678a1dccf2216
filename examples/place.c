/* One end maps a buffer, and the other writes straight into it with riowrite. */
#include "address.h"

#include <sidelane/rsocket.h>
#include <stdio.h>
#include <string.h>

/* Maps and placed writes raise no event. A byte on the stream, which follows them, tells. */
static void tell(int from, int to)
{
	char byte = 0;

	if (rsend(from, &byte, 1, 0) != 1 || rrecv(to, &byte, 1, 0) != 1)
		err(1, "cannot pass a byte");
}

int main(int argc, char **argv)
{
	static char target[4096];
	struct addrinfo *address;
	int listener, writer, owner;
	size_t size;

	if (argc != 4)
		errx(2, "usage: place ADDRESS PORT TEXT");
	address = resolve(argv[1], argv[2]);
	listener = rsocket(address->ai_family, SOCK_STREAM, 0);
	writer = rsocket(address->ai_family, SOCK_STREAM, 0);
	if (listener < 0 || writer < 0 || rbind(listener, address->ai_addr, address->ai_addrlen) ||
	    rlisten(listener, 1) || rconnect(writer, address->ai_addr, address->ai_addrlen))
		err(1, "cannot connect");
	freeaddrinfo(address);
	owner = raccept(listener, NULL, NULL);

	if (riomap(owner, target, sizeof(target) - 1, PROT_WRITE, 0, 0) < 0)
		err(1, "riomap");
	tell(owner, writer);
	size = strlen(argv[3]);
	if (riowrite(writer, argv[3], size, 0, 0) != size)
		errx(1, "riowrite did not place all of the text");
	tell(writer, owner);
	if (riounmap(owner, target, sizeof(target) - 1))
		err(1, "riounmap");
	puts(target);
	return 0;
}
