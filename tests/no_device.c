/* A host without RDMA, which this file brings about by hiding the devices. */
#include "support/test.h"

struct ibv_device **(ibv_get_device_list)(int *count)
{
	if (count)
		*count = 0;
	errno = ENOSYS;
	return NULL;
}

TEST(rsocket_says_that_there_is_no_device)
{
	assert_fails(rsocket(AF_INET, SOCK_STREAM, 0), ENODEV);
	assert_fails(rsocket(AF_INET6, SOCK_DGRAM, 0), ENODEV);
}

TEST(wrong_arguments_are_still_named_first)
{
	assert_fails(rsocket(AF_IB, SOCK_STREAM, 0), EAFNOSUPPORT);
}

TEST(the_waits_still_serve_ordinary_fds)
{
	struct epoll_event event = { .events = EPOLLOUT };
	struct pollfd entry = { .events = POLLOUT };
	int set = repoll_create(0);
	int pipes[2];

	assert_ok(pipe(pipes));
	entry.fd = pipes[1];
	ck_assert_int_eq(rpoll(&entry, 1, -1), 1);
	assert_ok(repoll_ctl(set, EPOLL_CTL_ADD, pipes[1], &event));
	ck_assert_int_eq(repoll_wait(set, &event, 1, -1), 1);
	assert_ok(rclose(set));
}
