/* One datagram socket answers many peers, each at the address that its datagram came from. */
#include "address.h"

#include <sidelane/rsocket.h>
#include <stdio.h>

#define PEERS 20

static int datagram_socket(int family)
{
	int fd = rsocket(family, SOCK_DGRAM, 0);
	int room = 65536;

	if (fd < 0 || rsetsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof(room)))
		err(1, "rsocket");
	return fd;
}

static void answer(int hub)
{
	struct sockaddr_storage from;
	socklen_t size = sizeof(from);
	int number;

	if (rrecvfrom(hub, &number, sizeof(number), 0, (struct sockaddr *)&from, &size) < 0)
		err(1, "rrecvfrom");
	number *= number;
	if (rsendto(hub, &number, sizeof(number), 0, (struct sockaddr *)&from, size) < 0)
		err(1, "rsendto");
}

int main(int argc, char **argv)
{
	struct addrinfo *address;
	int peers[PEERS];
	int sum = 0;
	int hub;

	if (argc != 3)
		errx(2, "usage: many-peers ADDRESS PORT");
	address = resolve(argv[1], argv[2]);
	hub = datagram_socket(address->ai_family);
	if (rbind(hub, address->ai_addr, address->ai_addrlen))
		err(1, "rbind");
	for (int i = 0; i < PEERS; i++) {
		peers[i] = datagram_socket(address->ai_family);
		if (rsendto(peers[i], &i, sizeof(i), 0, address->ai_addr, address->ai_addrlen) < 0)
			err(1, "rsendto");
	}
	freeaddrinfo(address);
	for (int i = 0; i < PEERS; i++)
		answer(hub);
	for (int i = 0; i < PEERS; i++) {
		int square;

		if (rrecv(peers[i], &square, sizeof(square), 0) < 0)
			err(1, "rrecv");
		sum += square;
	}
	printf("%d peers were answered, and their squares add up to %d\n", PEERS, sum);
	return 0;
}
