/* Waits for a pipe with repoll, as a program that was built for rdma-core's would. */
#include <sidelane/rsocket.h>
#include <unistd.h>

int main(void)
{
	struct epoll_event event = { .events = EPOLLIN };
	int set = repoll_create(1);
	int ends[2];

	return set < 0 || pipe(ends) || repoll_ctl(set, EPOLL_CTL_ADD, ends[0], &event) ||
	       write(ends[1], "x", 1) != 1 || repoll_wait(set, &event, 1, -1) != 1;
}
