/* What epoll sets give up when the program is short of fds. */
#ifndef SIDELANE_EPOLL_YIELD_H
#define SIDELANE_EPOLL_YIELD_H

/*
 * Closes the private fds of each set that has no socket on a lane. A set opens them again when it
 * next gets one. The lanes must be paused, and no lock of a sock may be held.
 */
void epoll_close_idle_fds(void);

#endif
