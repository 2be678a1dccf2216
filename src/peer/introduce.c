/* Makes peers of the two processes that hold a connection. peers_lock guards everything here. */
#include "core/budget.h"
#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/pool.h"
#include "core/self.h"
#include "peer/exchange.h"
#include "peer/greeting.h"
#include "peer/internal.h"
#include "shm/socket.h"

#include <sys/random.h>

/* Each holds an fd or two. */
#define PLACES 64U

/*
 * LISTENING -> OVER, or DIALLED -> GREETED -> OVER. In the directory an exchange comes before the
 * greetings: LISTENING <-> ANSWERED -> OVER, or DIALLED -> ASKED -> GREETED -> OVER.
 */
enum introduction_state {
	INTRODUCTION_OVER,
	INTRODUCTION_LISTENING,
	INTRODUCTION_ANSWERED,
	INTRODUCTION_DIALLED,
	INTRODUCTION_ASKED,
	INTRODUCTION_GREETED,
};

struct introduction {
	LIST_ENTRY(introduction) link;
	struct task task; /* outlives each use, as the state does */
	enum introduction_state state;
	enum reason result;
	unsigned int refusals;
	struct owner *owner; /* NULL if nobody awaits the result */
	struct wanted wanted;
	struct found found;
	int listener; /* or -1, as is socket */
	int socket;
	struct arena_plan plan; /* in our hello */
	int64_t deadline;
	struct exchange exchange;
	unsigned int guesses; /* shares that the listener has answered */
	int64_t reply_by;     /* for the other end's next step of the exchange */
};

static PER_PROCESS struct pool pool;
static PER_PROCESS LIST_HEAD(, introduction) pending;
static PER_PROCESS unsigned int places_taken;
static PER_PROCESS _Atomic int64_t crowded_until;
static PER_PROCESS uint64_t own_token;

static void close_watched(int *fd)
{
	if (*fd >= 0)
		service_unwatch(*fd);
	shm_close_socket(*fd);
	*fd = -1;
}

static void close_sockets(struct introduction *introduction)
{
	if (introduction->listener >= 0 && introduction->wanted.venue == VENUE_DIRECTORY)
		directory_unlist(introduction->wanted.entry);
	close_watched(&introduction->listener);
	close_watched(&introduction->socket);
}

static void conclude(struct introduction *introduction, enum reason result)
{
	close_sockets(introduction);
	service_cancel(&introduction->task);
	LIST_REMOVE(introduction, link);
	places_taken--;
	introduction->found.is_stranger = introduction->state == INTRODUCTION_ASKED;
	introduction->state = INTRODUCTION_OVER;
	introduction->result = result;
	if (introduction->owner)
		service_schedule(&introduction->owner->task, 1);
	else
		pool_give(&pool, introduction);
}

/* A foreign peer has no ports, since only an introduction can lead a connection to it. */
static bool note_peer(const struct introduction *introduction, uid_t user)
{
	const struct wanted *wanted = &introduction->wanted;

	if (introduction->found.is_foreign)
		return peers_have_foreign(introduction->found.token);
	return peers_note_port(introduction->found.token, user,
			       addr_port(wanted->accepted ? &wanted->local : &wanted->remote));
}

static bool is_plausible(struct introduction *introduction, int socket)
{
	const struct wanted *wanted = &introduction->wanted;
	bool plausible = wanted->venue != VENUE_BOTH_ADDRESSES ||
			 peer_user_is_plausible(peer_user(socket), &wanted->local, &wanted->remote,
						&(struct far_end){ 0 });

	introduction->refusals += !plausible;
	return plausible;
}

static int greet(const struct introduction *introduction, int socket, enum greeting_type type,
		 struct arena_plan plan, const int fds[SHM_FDS])
{
	return greeting_send(socket,
			     (struct greeting){
				     .type = type,
				     .flags = introduction->wanted.accepted ? GREETING_ACCEPTED : 0,
				     .token = own_token,
				     .ticket = introduction->found.ticket,
				     .plan = plan,
			     },
			     fds);
}

static void note_greeting(struct introduction *introduction, const struct greeting *greeting)
{
	introduction->found.token = greeting->token;
	introduction->found.is_foreign = introduction->wanted.venue != VENUE_BOTH_ADDRESSES ||
					 greeting_is_foreign(greeting, introduction->socket);
}

static enum reason refuse_key(struct introduction *introduction)
{
	introduction->refusals++;
	return REASON_KEY;
}

/* The peer takes over the socket and the doorbell, if this succeeds. */
static int befriend(struct introduction *introduction, struct acquaintance *acquaintance)
{
	int rc;

	acquaintance->socket = introduction->socket;
	acquaintance->user = peer_user(introduction->socket);
	if (introduction->found.is_foreign) {
		acquaintance->channel =
			peer_name_channel(introduction->socket, acquaintance->second);
		if (!acquaintance->channel)
			return -ENOENT;
	}
	service_unwatch(introduction->socket);
	rc = peers_add(acquaintance);
	if (rc)
		return rc;
	introduction->socket = -1;
	note_peer(introduction, acquaintance->user);
	return 0;
}

/* If the welcome cannot be sent, the dialler has gone, and the new peer soon follows. */
static enum reason welcome(struct introduction *introduction, const struct greeting *hello)
{
	struct arena_plan ours = arena_plan_for(budget_memory_for_peer());
	struct acquaintance acquaintance = { .token = hello->token,
					     .plan = { MIN(ours.slots, hello->plan.slots),
						       MIN(ours.chunks, hello->plan.chunks) } };
	int socket = introduction->socket;
	int bells[2] = { -1, -1 };
	int rc = acquaintance.memory = arena_create(acquaintance.plan);

	if (rc >= 0)
		rc = shm_open_pair(bells);
	acquaintance.bell = bells[0];
	if (!rc)
		rc = befriend(introduction, &acquaintance);
	if (rc) {
		greet(introduction, socket, GREETING_NO_ROOM, ours, NULL);
		os_private_close(bells[0]);
	} else if (greet(introduction, socket, GREETING_WELCOME, acquaintance.plan,
			 (int[]){ acquaintance.memory, bells[1] })) {
		os_call(shutdown, socket, SHUT_RDWR);
	}
	os_private_close(bells[1]);
	os_private_close(acquaintance.memory);
	return rc ? reason_of_shortage(rc) : REASON_NONE;
}

/* From here to advance, REASON_SEEKING means that the introduction goes on. */
static enum reason drop_caller(struct introduction *introduction)
{
	close_watched(&introduction->socket);
	introduction->state = INTRODUCTION_LISTENING;
	if (introduction->guesses < GUESSES_MAX)
		return REASON_SEEKING;
	introduction->refusals++;
	return REASON_PROOF;
}

static bool begin_exchange(struct introduction *introduction)
{
	const struct wanted *wanted = &introduction->wanted;
	uint32_t stamp = entry_stamp(wanted->entry, &wanted->hints);

	introduction->reply_by = clock_now() + EXCHANGE_SPAN;
	return exchange_begin(&introduction->exchange, wanted->hints.has_stamp ? &stamp : NULL);
}

static enum reason on_share(struct introduction *introduction, const uint8_t share[CURVE_SIZE])
{
	struct exchange_answer answer;

	if (!begin_exchange(introduction))
		return REASON_RESOURCES;
	answer = exchange_answer(&introduction->exchange, share,
				 peer_name_channel(introduction->socket, false));
	introduction->guesses++;
	introduction->state = INTRODUCTION_ANSWERED;
	return shm_send(introduction->socket, &answer, sizeof(answer), NULL, 0)
		       ? drop_caller(introduction)
		       : REASON_SEEKING;
}

static enum reason on_hello(struct introduction *introduction, const struct greeting *hello)
{
	int socket = introduction->socket;

	if (hello->type != GREETING_HELLO || !arena_plan_is_valid(hello->plan) || !hello->token ||
	    (bool)(hello->flags & GREETING_ACCEPTED) == introduction->wanted.accepted ||
	    (introduction->found.in_directory &&
	     !exchange_check_ticket(&introduction->exchange, hello->ticket,
				    introduction->found.secret)))
		return drop_caller(introduction);
	if (!greeting_is_genuine(hello)) {
		greet(introduction, socket, GREETING_WRONG_KEY, hello->plan, NULL);
		return refuse_key(introduction);
	}
	introduction->found.ticket = hello->ticket;
	note_greeting(introduction, hello);
	if (!note_peer(introduction, peer_user(socket)))
		return welcome(introduction, hello);
	greet(introduction, socket, GREETING_KNOWN, hello->plan, NULL);
	return REASON_NONE;
}

static enum reason on_reply(struct introduction *introduction, const struct greeting *reply,
			    int fds[SHM_FDS])
{
	struct arena_plan most = introduction->plan;
	int socket = introduction->socket;
	int rc;

	if (reply->type == GREETING_WRONG_KEY || !reply->token || !greeting_is_genuine(reply))
		return refuse_key(introduction);
	note_greeting(introduction, reply);
	if (reply->type == GREETING_KNOWN)
		note_peer(introduction, peer_user(socket));
	if (reply->type != GREETING_WELCOME)
		return reply->type == GREETING_KNOWN ? REASON_NONE : REASON_NO_PEER;
	/* The kernel drops the fds for which this process has no room. */
	if (fds[1] < 0)
		return REASON_FD_LIMIT;
	rc = arena_plan_is_valid(reply->plan) && reply->plan.slots <= most.slots &&
			     reply->plan.chunks <= most.chunks && shm_is_socket(fds[1])
		     ? befriend(introduction, &(struct acquaintance){ .token = reply->token,
								      .plan = reply->plan,
								      .second = true,
								      .memory = fds[0],
								      .bell = fds[1] })
		     : -EPROTO;
	introduction->refusals += rc == -EPROTO;
	if (rc == -ENOENT && peer_lacks_netlink)
		return REASON_NO_NETLINK;
	if (rc)
		return rc == -EPROTO ? REASON_PROOF : reason_of_shortage(rc);
	os_private_close(fds[0]);
	fds[0] = fds[1] = -1;
	return REASON_NONE;
}

static enum reason say_hello(struct introduction *introduction)
{
	int socket = introduction->socket;

	introduction->state = INTRODUCTION_GREETED;
	introduction->plan = arena_plan_for(budget_memory_for_peer());
	if (introduction->found.in_directory)
		introduction->found.ticket = exchange_ticket(introduction->found.secret);
	else
		os_call(getrandom, &introduction->found.ticket, sizeof(uint64_t), GRND_NONBLOCK);
	return is_plausible(introduction, socket) && !greet(introduction, socket, GREETING_HELLO,
							    introduction->plan, NULL)
		       ? REASON_SEEKING
		       : REASON_NO_PEER;
}

static enum reason send_share(struct introduction *introduction)
{
	introduction->state = INTRODUCTION_ASKED;
	if (!begin_exchange(introduction))
		return REASON_RESOURCES;
	return shm_send(introduction->socket, introduction->exchange.share, CURVE_SIZE, NULL, 0)
		       ? REASON_NO_PEER
		       : REASON_SEEKING;
}

/* An entry without our port may well be another connection's, which is no cause for alarm. */
static enum reason on_answer(struct introduction *introduction,
			     const struct exchange_answer *answer)
{
	bool has_our_port = entry_has_port(introduction->wanted.entry, &introduction->wanted.hints);
	uint64_t channel = peer_name_channel(introduction->socket, true);

	if (!channel)
		return peer_lacks_netlink ? REASON_NO_NETLINK : REASON_NO_PEER;
	if (exchange_check_answer(&introduction->exchange, answer, channel, has_our_port,
				  introduction->found.secret))
		return say_hello(introduction);
	introduction->refusals += has_our_port;
	return REASON_PROOF;
}

union heard {
	uint8_t share[CURVE_SIZE];
	struct exchange_answer answer;
	struct greeting greeting;
};

static enum reason on_message(struct introduction *introduction, const union heard *heard, int size,
			      int fds[SHM_FDS])
{
	bool listens = introduction->listener >= 0;

	if (introduction->state == INTRODUCTION_LISTENING && introduction->found.in_directory) {
		if (size == sizeof(heard->share))
			return on_share(introduction, heard->share);
	} else if (introduction->state == INTRODUCTION_ASKED) {
		if (size == sizeof(heard->answer))
			return on_answer(introduction, &heard->answer);
	} else if (size == sizeof(heard->greeting)) {
		return listens ? on_hello(introduction, &heard->greeting)
			       : on_reply(introduction, &heard->greeting, fds);
	}
	introduction->refusals += size > 0;
	return listens ? drop_caller(introduction) : REASON_NO_PEER;
}

static enum reason hear(struct introduction *introduction)
{
	union heard heard;
	int fds[SHM_FDS];
	int rc = shm_receive(introduction->socket, &heard, sizeof(heard), fds);
	enum reason result =
		rc == -EAGAIN ? REASON_SEEKING : on_message(introduction, &heard, rc, fds);

	shm_close_stranger(fds[0]);
	shm_close_stranger(fds[1]);
	return result;
}

/* A later caller takes the place of one that is silent, or too slow in the exchange. */
static enum reason take_calls(struct introduction *introduction)
{
	enum reason result = introduction->socket >= 0 ? hear(introduction) : REASON_SEEKING;
	int caller = result == REASON_SEEKING ? shm_accept(introduction->listener) : -EAGAIN;

	if (caller < 0)
		return caller == -EAGAIN || caller == -ECONNABORTED ? result
								    : reason_of_shortage(caller);
	if ((introduction->state == INTRODUCTION_ANSWERED &&
	     clock_now() < introduction->reply_by) ||
	    !is_plausible(introduction, caller) ||
	    service_watch(&introduction->task, caller, EPOLLIN)) {
		shm_close_socket(caller);
		return REASON_SEEKING;
	}
	result = drop_caller(introduction);
	introduction->socket = caller;
	return result == REASON_SEEKING ? hear(introduction) : result;
}

static enum reason advance(struct introduction *introduction)
{
	if (introduction->listener >= 0)
		return take_calls(introduction);
	if (introduction->state != INTRODUCTION_DIALLED)
		return hear(introduction);
	return introduction->found.in_directory ? send_share(introduction)
						: say_hello(introduction);
}

/* A stranger's entry that never answers must not keep the dialler from the next. */
static int64_t due_of(const struct introduction *introduction)
{
	return introduction->state == INTRODUCTION_ASKED
		       ? MIN(introduction->deadline, introduction->reply_by)
		       : introduction->deadline;
}

static void attend(struct task *task, bool readable)
{
	struct introduction *introduction = container_of(task, struct introduction, task);
	enum reason result;

	(void)readable;
	lock_take(&peers_lock);
	if (introduction->state != INTRODUCTION_OVER) {
		opening_begin();
		result = advance(introduction);
		opening_end();
		if (result == REASON_SEEKING && clock_now() >= due_of(introduction))
			result = REASON_NO_ANSWER;
		if (result != REASON_SEEKING)
			conclude(introduction, result);
		else
			service_schedule(task, due_of(introduction));
	}
	lock_release(&peers_lock);
}

/* Whichever end comes second dials. Both may come at once, and then one finds the name taken. */
static int open_by_both_addresses(struct introduction *introduction, bool may_listen)
{
	const struct wanted *wanted = &introduction->wanted;
	struct shm_name name = wanted->accepted ? shm_name_of(&wanted->remote, &wanted->local)
						: shm_name_of(&wanted->local, &wanted->remote);
	int fd = shm_dial(name);

	if (fd == -ECONNREFUSED && may_listen) {
		fd = introduction->listener = shm_listen(name);
		if (fd != -EADDRINUSE)
			return fd;
		fd = shm_dial(name);
	}
	introduction->listener = -1;
	return introduction->socket = fd;
}

/* Only the end that accepted can tell that NAT is at work, so in the other venues it listens. */
static int open_socket(struct introduction *introduction, bool may_listen)
{
	struct wanted *wanted = &introduction->wanted;
	bool in_directory = wanted->venue == VENUE_DIRECTORY;

	if (wanted->venue == VENUE_BOTH_ADDRESSES)
		return open_by_both_addresses(introduction, may_listen);
	if (!wanted->accepted)
		return introduction->socket = in_directory
						      ? directory_dial(wanted->entry)
						      : shm_dial(shm_name_of(&wanted->local, NULL));
	if (!may_listen)
		return -EBUSY;
	return introduction->listener = in_directory
						? directory_listen(&wanted->hints, &wanted->entry)
						: shm_listen(shm_name_of(&wanted->remote, NULL));
}

/* A dial that finds nobody and a name that is taken are a part of every search. */
static enum reason obstacle_of(const struct wanted *wanted, int error)
{
	if (error == -EMFILE || error == -ENFILE)
		return REASON_FD_LIMIT;
	return wanted->venue == VENUE_DIRECTORY &&
			       (error == -EROFS || error == -ENOSPC || error == -EACCES)
		       ? REASON_NO_DIRECTORY
		       : REASON_NONE;
}

static bool start(struct introduction *introduction, bool may_listen, enum reason *obstacle)
{
	int fd;

	introduction->listener = introduction->socket = -1;
	os_hold_forks();
	fd = open_socket(introduction, may_listen);
	os_release_forks();
	introduction->task.run = attend;
	if (fd < 0 || service_watch(&introduction->task, fd, EPOLLIN)) {
		*obstacle = obstacle_of(&introduction->wanted, fd);
		close_sockets(introduction);
		return false;
	}
	introduction->state =
		fd == introduction->listener ? INTRODUCTION_LISTENING : INTRODUCTION_DIALLED;
	introduction->result = REASON_SEEKING;
	introduction->refusals = introduction->guesses = 0;
	introduction->found =
		(struct found){ .in_directory = introduction->wanted.venue == VENUE_DIRECTORY };
	introduction->deadline = introduction->owner ? NEVER : clock_now() + SAMPLE_SPAN;
	service_schedule(&introduction->task,
			 fd == introduction->listener ? introduction->deadline : 1);
	LIST_INSERT_HEAD(&pending, introduction, link);
	places_taken++;
	return true;
}

struct introduction *introduction_begin(struct owner *owner, const struct wanted *wanted,
					enum effort effort, enum reason *obstacle)
{
	struct introduction *introduction = NULL;
	bool has_place;

	lock_take(&peers_lock);
	if (!own_token)
		os_call(getrandom, &own_token, sizeof(own_token), GRND_NONBLOCK);
	has_place = effort != EFFORT_DIAL &&
		    places_taken < (effort == EFFORT_FULL ? PLACES : PLACES / 2);
	if (!has_place && effort != EFFORT_DIAL)
		crowded_until = clock_coarse() + DEMAND_SPAN;
	/* An end without a place can still dial, since that ends soon. */
	*obstacle = REASON_NONE;
	if (own_token && !self_pauses && places_taken < 2 * PLACES) {
		if (budget_has_fds(4))
			introduction = pool_take(&pool, sizeof(*introduction));
		else
			*obstacle = REASON_FD_LIMIT;
	}
	if (introduction) {
		introduction->owner = owner;
		introduction->wanted = *wanted;
	}
	if (introduction && !start(introduction, has_place, obstacle)) {
		pool_give(&pool, introduction);
		introduction = NULL;
	}
	lock_release(&peers_lock);
	return owner ? introduction : NULL;
}

enum reason introduction_result(struct introduction *introduction, struct found *found,
				unsigned int *refusals)
{
	enum reason result;

	lock_take(&peers_lock);
	result = introduction->result;
	*found = introduction->found;
	*refusals += introduction->refusals;
	introduction->refusals = 0;
	lock_release(&peers_lock);
	return result;
}

enum reason introduction_refusal(const struct introduction *introduction)
{
	uint32_t type = 0;
	bool differs;

	lock_take(&peers_lock);
	if (introduction->state == INTRODUCTION_GREETED)
		os_call(recvfrom, introduction->socket, &type, sizeof(type),
			MSG_PEEK | MSG_DONTWAIT);
	differs = type == GREETING_WRONG_KEY || introduction->result == REASON_KEY;
	lock_release(&peers_lock);
	return differs ? REASON_KEY : REASON_NONE;
}

/* One that is in touch with the other end goes on, for the sake of later connections. */
void introduction_end(struct introduction *introduction)
{
	lock_take(&peers_lock);
	introduction->owner = NULL;
	introduction->deadline = clock_now() + MEET_SPAN;
	if (introduction->state == INTRODUCTION_OVER)
		pool_give(&pool, introduction);
	else if (introduction->socket < 0 && !os_events(introduction->listener, POLLIN))
		conclude(introduction, REASON_NO_PEER);
	else
		service_schedule(&introduction->task, introduction->deadline);
	lock_release(&peers_lock);
}

bool introduction_is_awaited(const union addr *client)
{
	int socket;

	os_hold_forks();
	socket = shm_dial(shm_name_of(client, NULL));
	shm_close_socket(socket);
	os_release_forks();
	return socket >= 0;
}

bool introductions_are_crowded(void)
{
	return clock_coarse() < crowded_until;
}

void introductions_cancel(void)
{
	while (!LIST_EMPTY(&pending))
		conclude(LIST_FIRST(&pending), REASON_NO_PEER);
}
