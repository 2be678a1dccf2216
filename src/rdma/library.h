/* Lets the program fork while another thread is inside the RDMA libraries. */
#ifndef SIDELANE_RDMA_LIBRARY_H
#define SIDELANE_RDMA_LIBRARY_H

/*
 * Call around whatever may open an fd or take one of the libraries' global locks. They nest. Forks
 * wait meanwhile, unless library_remember has succeeded.
 */
void library_enter(void);
void library_leave(void);
/*
 * Notes the state of librdmacm, if nobody has used it yet, so that a child can go back to that.
 * The libraries must be loaded, and forks held.
 */
void library_remember(void);

#endif
