/*
 * The rules of docs/one-host.md, from READY on: two ends, their shared memory and the kernel's TCP.
 * It follows src/local/, and uses the names of its functions and fields. tests/model.sh runs it.
 *
 * Each system call begins with `step`, as does each access to a word that the peer can still use.
 * There the scheduler may run the other end, or kill this one. It may also never come back, so every
 * check covers an end that is stopped for good. One process stands for an end's program and its
 * service thread, since both work under the socket's lock.
 *
 * check_send() and check_receive() compare each result with what TCP could have given.
 * check_waiting() looks for lost wake-ups. A close or a hand-over must reach is_over without any
 * step of the peer's, though a close may first wait for its own timer in OUT_GRACE.
 *
 * BYTES0 and BYTES1 are how much each program may send. Both directions start on the lane, unless
 * MOVING is defined. These macros are sets of ends, in which 1 is end 0, 2 is end 1 and 3 is both:
 *
 *   RETURN      may return to TCP at any time, as for a full or idle lane
 *   HALF_CLOSE  may shut down its sending side
 *   CLOSE       may close or exit
 *   HAND_OVER   may give its socket to code without the shim
 *   UNLINK      may leave the lane at once and go on, as for an exec that fails
 *   KILL        may be killed; only one end ever is
 *   FUTEX       may sleep in a blocking receive
 *   DOORBELL    may sleep in poll
 *
 * With FORKED, a second process shares the socket of end 0, and may go on with it after a kill.
 * With OUST as well, the second process may also oust an owner that is stopped between two calls.
 * That owner may stay stopped, step down, or be killed. With SIGNS instead, no mark can be seen, and
 * the second process needs the peer's sign. BROKEN names a rule to break.
 *
 * Left out: the search and the proof, the reuse of chunks and slots, waiting for room, a resend that
 * finds no room, the fast paths, several threads on one socket, shutdown for reading, a program's
 * own SO_LINGER, raw system calls on a lane, a peer that cheats or is let go, packets that are
 * late or lost, a fork at both ends, a sock_diag query that fails, and the reset by a forked process
 * that has waited in vain. A ring of the service thread's doorbell is one step. Memory is
 * sequentially consistent.
 */

#ifndef BYTES0
#define BYTES0 1
#endif
#ifndef BYTES1
#define BYTES1 0
#endif
#ifndef RETURN
#define RETURN 0
#endif
#ifndef HALF_CLOSE
#define HALF_CLOSE 0
#endif
#ifndef CLOSE
#define CLOSE 0
#endif
#ifndef HAND_OVER
#define HAND_OVER 0
#endif
#ifndef UNLINK
#define UNLINK 0
#endif
#ifndef KILL
#define KILL 0
#endif
#ifndef FUTEX
#define FUTEX 0
#endif
#ifndef DOORBELL
#define DOORBELL 0
#endif
#ifndef MOVING
#define MOVING 0
#endif
#ifndef FORKED
#define FORKED 0
#endif
#ifndef SIGNS
#define SIGNS 0
#endif
#ifndef OUST
#define OUST 0
#endif

#define NO_RESEND		1	/* A sender that returns forgets what is unconsumed. */
#define NO_FREEZE		2	/* It resends while the receiver can still consume. */
#define NO_LINGER		3	/* It does not borrow SO_LINGER. */
#define NO_DRAIN		4	/* It borrows SO_LINGER while the kernel has unsent bytes. */
#define LATE_BORROWED		5	/* It sets BORROWED after it has borrowed. */
#define EARLY_DONE		6	/* It sets DONE before it resends. */
#define NO_REFUSAL		7	/* It ignores the reset that answers its resend. */
#define TRUST_FIN		8	/* It drops ECONNRESET if the peer had set FIN. */
#define LATE_FIN		9	/* A receiver loads FIN after "written". */
#define NO_SALVAGE		10	/* It does not take from the lane what was not resent. */
#define NO_TCP_READ		11	/* It translates a reset although its bytes were unread. */
#define AWAIT_DONE		12	/* A close or a hand-over waits for the peer's DONE. */
#define FORGET_ERROR		13	/* A hand-over drops an error that a resend has taken. */
#define NO_SUMMONS		14	/* A hand-over does not tell the peer's service thread. */
#define NO_WILL			15	/* A forked process goes on after a death in a resend. */
#define NO_SECOND_LOOK		16	/* A thread sleeps as soon as it has asked to be woken. */
#define LATE_RUNG		17	/* It clears "rung" after it has taken the news. */
#define TRUST_FUTEX		18	/* The service thread wakes nobody if the word is even. */
#define LOSE_ERROR		19	/* A forked process is not given the error of a resend. */
#define KEEP_RESENT		20	/* A receiver that leaves keeps what a dying peer has resent. */
#define HASTY_END		21	/* It shows the kernel's end of file before it has returned. */
#define IGNORE_MARK		22	/* A forked process goes on although the peer is owed a resend. */
#define IGNORE_OUSTING		23	/* A hand-over relies on the resend of an ousted peer. */
#define NO_IDLE_CHECK		24	/* A sender whose bytes lie unread never looks for the mark. */
#define DROP_QUEUE		25	/* The rest is put back without the bytes that TCP had queued. */
#define HASTY_SIGN		26	/* An end that has left bytes in the lane puts up its sign. */
#ifndef BROKEN
#define BROKEN 0
#endif

#define WINDOW		1	/* What a receive queue holds. */
#define SEND_BUFFER	2	/* What an unsent queue holds. */
#define LANE_SIZE	2	/* What one direction of the lane holds. */

#define peer		(1 - me)
#define may(ends)	((ends) >> me & 1)
#define MIN(a, b)	((a) < (b) -> (a) : (b))

/* What a call gives. Zero stands for EAGAIN, and for no error. */
#define BYTE		1
#define END		2
#define ECONNRESET	3
#define EPIPE		4

/* The result of this step's call, and the byte that it read. Both are zero between steps. */
byte result, value;

/* ---- The kernel's TCP ---- */

/* The counts are of the bytes that this socket sends. Each byte is its number in the stream. */
typedef Socket {
	byte stream[4];
	byte put;	/* Those from "arrived" to here are the unsent queue. */
	byte arrived;	/* Those from "taken" to here are the other socket's receive queue. */
	byte taken;
	byte error;	/* The kernel reports it once. */
	bit shut, fin_arrived, shut_for_reading, linger_zero;
	bit closed, disconnected;
	bit marked;	/* By peer_mark_left. */
	bit reconnected;	/* By rest_put_back. The receive queue is then "rest", up to a zero. */
	byte rest[3];
	bit has_event	/* For the service thread's epoll set. */
};

Socket socket[2];
bit was_reset;

#define Near		socket[me]
#define Far		socket[peer]
#define tcp_queued	(Near.disconnected -> 0 : Far.arrived - Far.taken)
#define tcp_has_ended	(was_reset || Far.fin_arrived)
#define tcp_readable	(tcp_queued || tcp_has_ended || Near.shut_for_reading)
/* sock_diag shows the mark only while the socket is both open and connected. */
#define shows_mark(e)	(socket[e].marked && !socket[e].closed && !was_reset && \
			 !(socket[0].fin_arrived && socket[1].fin_arrived))

/* Nothing is transmitted after a reset, so it discards both unsent queues. */
inline reset_by(e) {
	if
	:: !was_reset ->
		was_reset = 1;
		socket[1 - e].error = (socket[e].fin_arrived -> EPIPE : ECONNRESET);
		socket[1 - e].has_event = 1
	:: else
	fi
}

/* Loopback delivers at once all that the window allows. A closed socket answers with a reset. */
inline transmit(e) {
	do
	:: !was_reset && socket[e].arrived < socket[e].put &&
	   (socket[1 - e].closed || socket[e].arrived - socket[e].taken < WINDOW) ->
		if
		:: socket[1 - e].closed -> reset_by((1 - e))
		:: else -> socket[e].arrived++; socket[1 - e].has_event = 1
		fi
	:: !was_reset && socket[e].arrived == socket[e].put && socket[e].shut &&
	   !socket[e].fin_arrived ->
		socket[e].fin_arrived = 1;
		socket[1 - e].has_event = 1
	:: else -> break
	od;
	skip
}

inline tcp_send(number) {
	if
	:: Near.error -> result = Near.error; Near.error = 0
	:: !Near.error && (was_reset || Near.shut) -> result = EPIPE
	:: else ->
		/* The configurations are small enough that TCP alone would never be full. */
		assert(Near.put - Near.arrived < SEND_BUFFER);
		Near.stream[Near.put] = number;
		Near.put++;
		transmit(me);
		result = BYTE
	fi
}

inline tcp_recv() {
	if
	:: tcp_queued ->
		value = Far.stream[Far.taken];
		Far.stream[Far.taken] = 0;
		Far.taken++;
		transmit(peer);
		result = BYTE
	:: Near.reconnected ->
		value = Near.rest[0];
		Near.rest[0] = Near.rest[1]; Near.rest[1] = Near.rest[2]; Near.rest[2] = 0;
		result = (value -> BYTE : (Near.error -> Near.error : END))
	:: Near.disconnected && !Near.reconnected -> result = ECONNRESET
	:: else ->
		result = (Near.error && !Far.fin_arrived -> Near.error : (tcp_readable -> END : 0));
		Near.error = (Far.fin_arrived -> Near.error : 0)
	fi
}

inline tcp_shutdown() {
	Near.shut = 1;
	transmit(me)
}

inline tcp_close() {
	if
	:: Near.linger_zero || tcp_queued -> reset_by(me)
	:: else -> tcp_shutdown()
	fi;
	Near.closed = 1; Near.error = 0; Near.linger_zero = 0
}

/* A connect to AF_UNSPEC. It empties the receive queue too, and every later call fails. */
inline flow_reset() {
	reset_by(me);
	Near.disconnected = 1; Near.reconnected = 0
}

/* ---- The shared memory ---- */

/* The flags of "state". */
#define READY		1
#define SWITCHED	2
#define BORROWED	4
#define FIN		8
#define DONE		16
#define OUSTED		32

/* One end's slot, and what else its peer can see of it. The counts are of what that end sends. */
typedef Slot {
	byte state, switch_at, written, consumed;
	byte tcp_read;		/* What this end has read from TCP. */
	bit sealed, frozen;
	bit dead;		/* The robust futex. */
	bit futex;		/* The word is odd. */
	bit bell;		/* The slot names a doorbell. */
	bit news, rung;		/* The doorbell's bit for this lane, and its flag. */
	bit summoned		/* The service thread has a message, or the Unix socket has ended. */
};

Slot slot[2];
byte rings[2];			/* The bytes that are unread in each end's doorbell. */

#define Out	slot[me]
#define In	slot[peer]

/* ---- What each end keeps to itself ---- */

mtype = {
	OUT_TCP, OUT_DRAINING, OUT_LANE, OUT_GRACE, OUT_RESEND, OUT_DONE,
	IN_TCP, IN_READY, IN_LANE, IN_REPLAY, IN_KEPT, IN_DONE,
	/* What the end is doing. */
	IDLE, SERVING, SENDING, RECEIVING, WAITING, ASLEEP, HANDING, CLOSING, ORPHANED, GONE,
	/* How far the forked process has come in take_hold, and then the owner in step_down. */
	UNUSED, MARKED, UNOPPOSED, HOLD_LOST, SEALED_IN, SEALED_OUT, SAID_OUSTED, OWNER_GONE
};

typedef Local {
	mtype tx, rx, call;
	byte peer_state, arrived, queued;	/* As last seen, as are the next four. */
	bit sealed, peer_is_dead, kernel_has_ended, hung_up;
	bit saw_error;		/* POLLERR */
	bit peer_is_ousted;
	byte at;		/* How much of the lane the program has read. */
	byte tcp_until, kept, resent;
	byte error;		/* Taken from the kernel, and not yet given to the program. */
	bit may_be_ready;	/* No thread is waiting on the kernel's socket. */
	bit requested, unlinks;	/* A return is asked for, and with RETURN_UNLINK. */
	bit returning;
	bit timed_out;		/* The deadline of the grace, or of a dead peer's resend, has passed. */
	bit translates;		/* A reset stands for the end of the stream. */
	bit fin_due, ended_peer, ended_reset;
	bit tcp_news, owes_wake, owes_summons;
	bit again;		/* The state has changed, so local_step goes round once more. */
	bit loses_bytes		/* HOLD_BYTES. A forked process can also see fin_due and error. */
};

Local locals[2];
mtype ousting = UNUSED;
bit has_taken_rest;	/* End 1 has, from a peer that it knew to be dead. */

#define was_ousted	(ousting != UNUSED && ousting != MARKED && ousting != UNOPPOSED)
#define ousted_owner_remains	(was_ousted && ousting != OWNER_GONE)

#define I		locals[me]
#define tcp_left	(I.tcp_until - MIN(I.tcp_until, Far.taken))
#define lane_unread	(I.arrived - I.at)
#define follows_peer	(I.rx != IN_KEPT && I.rx != IN_DONE)
#define is_over		(I.tx == OUT_DONE && I.rx == IN_DONE)
#define gives_up_fd	(I.call == CLOSING || I.call == HANDING)
#define must_leave	(gives_up_fd || I.unlinks)
#define shows_ending	(I.rx == IN_KEPT && (I.translates || I.ended_reset))
#define uses_kernel	(I.rx == IN_TCP || I.rx == IN_DONE)
#define tcp_unread	(I.rx == IN_READY || I.rx == IN_REPLAY -> I.queued : MIN(I.queued, tcp_left))
/* Only the wake-up for an ousting may depend on the watch that begins after 10 ms. */
#define needs_watching	(I.rx != IN_READY && I.rx != IN_LANE || I.queued < tcp_left || was_ousted)
#define stream_has_ended	(I.rx != IN_REPLAY && !tcp_left && (I.ended_peer || I.ended_reset))

/* ---- What the programs have seen, and what TCP could have shown them ---- */

typedef Program {
	byte sent, got;
	byte promised;		/* The bytes whose sends have returned. */
	bit ended;		/* It has begun to shut down or to close, or has been killed. */
	bit finished;		/* It has seen an end of file or an error. */
	bit was_told;		/* A send has failed with ECONNRESET, which TCP reports only once. */
	bit may_reset;		/* TCP could give it ECONNRESET. A half-close does not rule that out. */
	bit must_reset;		/* The peer closed with its bytes unread, so TCP would. */
	bit is_raw		/* It has left the lane without waiting for the peer, or was forked. */
};

Program program[2];
bit was_killed;

#define Mine	program[me]
#define Theirs	program[peer]

/* On TCP, the FIN of the end e could still be behind bytes that do not fit the window. */
#define fin_is_stuck(e)	(program[e].sent - program[1 - e].got > WINDOW)

/* The end begins to close, or is killed. */
inline note_end() {
	Theirs.must_reset = Theirs.must_reset || (!Mine.ended && Theirs.promised > Mine.got);
	Mine.ended = 1
}

/* Its socket closes. A send that has begun may count as before that, or as after it. */
inline note_close() {
	Theirs.may_reset = Theirs.may_reset || Theirs.sent > Mine.got || locals[peer].call == SENDING
}

/*
 * The allowed exception: after a kill, a program may get an error where TCP would have given none.
 * - A reader that has left the lane, or a forked process, may get it in place of the last bytes.
 * - A reader that is still on the lane gets every byte first. It gets the error only if its peer died
 *   in the midst of a resend, and the peer's socket stayed open.
 * A reader that hands its socket over also resets the connection if it has taken the bytes of a peer
 * that seemed to be ousted, since it cannot put them back into a connection that goes on.
 */
#define EXCUSED	(was_killed && (Mine.is_raw || Far.disconnected || Near.disconnected) || \
		 ousting != UNUSED && socket[1].disconnected)

inline check_send() {
	if
	:: result == BYTE -> Mine.sent++
	:: result == ECONNRESET -> assert(Mine.may_reset || EXCUSED); Mine.was_told = 1
	:: result == EPIPE -> assert(Far.closed || Far.disconnected || Near.disconnected)
	:: else
	fi
}

inline check_receive() {
	if
	:: result == BYTE -> assert(value == Mine.got + 1); Mine.got++
	:: result == END ->
		assert(Mine.was_told || (Theirs.ended && Mine.got == Theirs.sent));
		assert(Mine.was_told || Mine.is_raw || !Mine.must_reset);
		Mine.finished = 1
	:: result == ECONNRESET ->
		assert(Mine.may_reset || EXCUSED);
		/* TCP loses a killed writer's bytes only if that writer had some unread. */
		assert(Mine.may_reset || Mine.is_raw || Mine.got == Theirs.sent);
		Mine.finished = 1
	:: else
	fi
}

/* ---- Steps ---- */

#define RUN	0
#define DIE	1

/* An end runs from one `step` to the next when the scheduler gives it a turn. */
chan turn[2] = [0] of { bit };

#if KILL
#define step	if :: turn[me]?RUN :: turn[me]?DIE -> goto killed fi
#else
#define step	turn[me]?RUN
#endif

inline say(flag) {
	Out.state = Out.state | flag;
	I.owes_wake = 1
}

inline enter(state) {
	I.rx = state;
	I.again = 1;
	I.timed_out = 0;
	I.loses_bytes = (I.kept > 0)
}

/* ---- Receiving ---- */

inline look_at_kernel() {
	step;
	d_step {
		I.kernel_has_ended = tcp_has_ended;
		I.hung_up = was_reset || (Near.shut && Far.fin_arrived);
		I.saw_error = (Near.error != 0);
		I.tcp_news = 0;
		I.queued = 0
	};
	if
	:: !uses_kernel && tcp_readable -> step; I.queued = tcp_queued
	:: else
	fi
}

/* The peer writes its words and then uses TCP, so the words explain whatever TCP has shown. */
inline look_at_peer() {
#if BROKEN == LATE_FIN
	step; I.arrived = In.written; I.sealed = In.sealed;
	step; I.peer_state = In.state
#else
	step; I.peer_state = In.state;
	step; I.arrived = In.written; I.sealed = In.sealed
#endif
}

/* receiving_finds_peer_ousted. A peer that marks its own socket has frozen its direction first. */
inline look_for_ousting() {
	if
	:: !I.peer_is_ousted && !I.peer_is_dead ->
		step;
		if
		/* Once both FINs have passed, the kernel no longer shows the socket. */
		:: shows_mark(peer) || (Near.shut && Far.fin_arrived && !was_reset) -> step; I.peer_is_ousted = !In.frozen
		:: else
		fi;
#if OUST
		step; I.peer_is_ousted = I.peer_is_ousted || (In.state & OUSTED)
#endif
	:: else
	fi
}

/* Fields that no longer matter are cleared here and elsewhere, which keeps the search small. */
inline forget_lane() {
	I.peer_state = 0; I.arrived = 0; I.at = 0; I.sealed = 0; I.queued = 0; I.tcp_until = 0;
	I.kept = 0; I.translates = 0; I.ended_peer = 0; I.may_be_ready = 0; I.peer_is_ousted = 0;
	I.kernel_has_ended = 0; I.hung_up = 0; I.saw_error = 0; I.tcp_news = 0
}

inline leave() {
	has_taken_rest = has_taken_rest || (SIGNS && I.peer_is_dead && (!lane_unread || (I.peer_state & DONE)));
	Near.shut_for_reading = I.ended_peer && !(I.peer_state & DONE) && !lane_unread && !tcp_left &&
				I.call != CLOSING && !I.kernel_has_ended;
	forget_lane();
	enter(IN_DONE)
}

/* The kept bytes are the last of the lane's. */
inline keep_rest(size) {
	has_taken_rest = SIGNS && I.peer_is_dead;
	I.kept = size;
	I.at = I.arrived;
	I.translates = I.peer_is_dead && (I.peer_state & BORROWED) && Out.consumed == Out.written;
	enter(IN_KEPT)
}

#define on_tcp	(Far.taken + I.queued)
#define missing	(lane_unread - MIN(lane_unread, on_tcp - MIN(on_tcp, I.tcp_until)))

inline salvage() {
	value = (BROKEN == NO_SALVAGE -> 0 : missing);
	I.tcp_until = I.tcp_until + lane_unread - missing;
	keep_rest(value);
	value = 0
}

inline receiving_cut() {
	flow_reset();
	I.ended_peer = 0; I.ended_reset = 1; I.error = ECONNRESET; I.translates = 0;
	I.kept = (tcp_left -> 0 : I.kept);
	I.tcp_until = 0;
	enter(IN_KEPT)
}

inline follow_replay() {
	if
	:: I.peer_is_dead && (I.kernel_has_ended || !missing) -> d_step { salvage() }
	:: !I.peer_is_dead && I.kernel_has_ended && (!missing || I.saw_error) -> d_step { leave() }
	:: !I.peer_is_dead && I.kernel_has_ended && missing && !I.saw_error ->
		step; d_step { receiving_cut() }
	/* Another process holds the socket, and nobody can tell how much was resent. */
	:: I.peer_is_dead && !I.kernel_has_ended && missing && I.timed_out && !I.queued ->
		step; d_step { salvage(); receiving_cut() }
	:: else
	fi
}

#define awaits_reset	(I.peer_is_dead && I.ended_peer && !I.kernel_has_ended)

/* A dead peer's words are final, so reading tcp_read needs no step. */
inline follow_ending() {
#if OUST
	/* A live peer must be reset if this end dies with kept bytes unread. */
	Near.linger_zero = Near.linger_zero || (I.kept && I.tx == OUT_DONE);
#endif
	if
	:: I.kernel_has_ended && I.queued < tcp_left ->
		I.kept = 0; I.tcp_until = 0; I.ended_peer = 0; I.translates = 0
	:: else
	fi;
	I.translates = I.translates && I.queued <= tcp_left && (!I.kernel_has_ended || I.hung_up) &&
		       (Near.put == In.tcp_read || BROKEN == NO_TCP_READ);
	I.ended_peer = I.ended_peer || (I.translates && I.hung_up);
	if
	/* A reset behind a half-close leaves the end of the stream as it is. */
	:: !I.translates && I.hung_up && I.peer_is_dead && I.ended_peer && I.queued == tcp_left ->
		Near.error = 0; I.error = EPIPE; I.ended_reset = 1
	:: else ->
		if
		:: !I.translates && !I.kept && !awaits_reset -> leave()
		:: else
		fi
	fi
}

#define is_kept		(I.kept || shows_ending)
#define is_latched	(I.ended_reset && !I.ended_peer)
#define ends_in_reset	((!I.translates || I.ended_reset) && \
			 (is_latched || I.error == ECONNRESET || (!I.error && !shows_ending && Near.error)))

/*
 * Connects the socket anew, to one that sends the bytes of its queue, the kept bytes, and the ending.
 * A kill closes that other socket, which ends the stream wherever it has got to.
 */
inline rest_put_back() {
	d_step {
		first = (tcp_queued && BROKEN != DROP_QUEUE -> Far.stream[Far.taken] : 0);
		resets = ends_in_reset;
		I.loses_bytes = 1
	};
	step; d_step { flow_reset() };
	step; Near.reconnected = 1; Near.error = 0;
	step;
	d_step {
		Near.rest[0] = first;
		first = (first > 0);
		do
		:: I.kept -> I.kept--; Near.rest[first] = In.switch_at + I.arrived - I.kept; first++
		:: else -> break
		od;
		first = 0
	};
	step; Near.error = (resets -> ECONNRESET : 0); resets = 0; I.ended_peer = 0
}

inline abandon() {
	step;
	if
#if HAND_OVER
	:: I.call == HANDING && tcp_has_ended && (is_kept -> tcp_queued == tcp_left : I.error) ->
		rest_put_back()
#endif
	:: else ->
		if
		:: I.kept || I.error -> d_step { flow_reset() }
		:: else
		fi
	fi;
	d_step { I.error = 0; Near.linger_zero = 0; leave() }
}

inline receiving_return() {
	if
	:: I.rx == IN_TCP || (follows_peer && (I.peer_state & DONE)) ||
	   (I.rx == IN_READY && ((I.sealed && !I.arrived) || I.peer_is_dead || I.kernel_has_ended)) ->
		d_step { leave() }
	:: else
	fi;
	if
	:: I.rx == IN_LANE && lane_unread ->
		step;
		if
		:: In.frozen -> I.rx = IN_REPLAY; goto update
		:: else
		fi
	:: else
	fi;
#if FORKED
	/* The forked process also marks and then looks, so at least one of the two sees a mark. */
	if
	:: follows_peer && must_leave && lane_unread && I.call != CLOSING ->
		step; Near.marked = 1;
#if BROKEN != IGNORE_OUSTING
		look_for_ousting()
#endif
	:: else
	fi;
#endif
	if
	:: I.rx == IN_REPLAY -> follow_replay()
	:: I.rx == IN_LANE && (I.peer_is_dead || I.peer_is_ousted || I.kernel_has_ended) ->
		/* Without an ousting, only a return with nothing to resend ends TCP this early. */
		assert(I.peer_is_dead || !lane_unread || I.peer_is_ousted || was_ousted);
		if
		:: !I.peer_is_dead && lane_unread ->
			/* The peer may not be ousted after all, so its freeze competes for the bytes. */
			step;
			if
			:: In.frozen -> I.rx = IN_REPLAY; I.again = 1
			:: else -> d_step { In.consumed = I.arrived; keep_rest(lane_unread) }
			fi
		:: else -> d_step { keep_rest(lane_unread) }
		fi
	:: else
	fi;
	if
	:: I.rx == IN_KEPT && !I.ended_reset -> d_step { follow_ending() }
	:: else
	fi;
	if
	:: follows_peer && must_leave && BROKEN != AWAIT_DONE ->
		step;
		In.frozen = 1;
		I.owes_summons = I.owes_summons || lane_unread || I.call != CLOSING;
#if KILL
		step;
		if
		:: I.rx == IN_LANE && !I.peer_is_dead && In.dead ->
			/* keep_late. Nobody can tell how much the peer resent before it died. */
			I.peer_is_dead = 1;
			step;
			d_step {
				I.peer_state = In.state;
				if
				:: I.peer_state & DONE -> leave()
				:: !(I.peer_state & DONE) && lane_unread && BROKEN != KEEP_RESENT ->
					receiving_cut()
				:: else -> keep_rest(lane_unread)
				fi
			}
		:: else -> d_step { leave() }
		fi
#else
		d_step { leave() }
#endif
	:: else
	fi;
	if
	:: I.rx == IN_KEPT && gives_up_fd -> abandon()
	:: else
	fi
}

/* ---- Sending ---- */

inline sending_step() {
#if MOVING
	if
	:: I.tx == OUT_TCP && (I.peer_state & READY) ->
		step; Out.switch_at = Near.put;
		step; say(SWITCHED); I.tx = OUT_DRAINING; I.again = 1
	:: else
	fi;
	if
	:: I.tx == OUT_DRAINING ->
		step;
		if
		:: Near.put == Near.arrived || was_reset || BROKEN == NO_DRAIN ->
			I.tx = OUT_LANE; I.again = 1;
#if BROKEN == LATE_BORROWED
			step; Near.linger_zero = 1;
			step; say(BORROWED)
#else
			step; say(BORROWED);
			step; Near.linger_zero = (BROKEN != NO_LINGER)
#endif
		:: else
		fi
	:: else
	fi;
#endif
	if
	:: I.fin_due && I.tx == OUT_LANE && !(Out.state & FIN) -> step; say(FIN)
	:: I.fin_due && I.tx != OUT_LANE -> I.requested = 1; I.again = 1
	:: else
	fi
}

/* The kernel takes the reset that answers a resend for the answer to a late send. */
inline note_refusal() {
	I.error = (I.error -> I.error : Near.error);
	Near.error = 0;
	if
	:: !(I.peer_state & FIN) -> I.error = ECONNRESET
	:: (I.peer_state & FIN) && (BROKEN == TRUST_FIN || (I.peer_is_dead && !(I.peer_state & DONE))) ->
		I.error = EPIPE
	:: else
	fi
}

#define has_unread	(uses_kernel -> tcp_queued : tcp_unread || lane_unread)
#define is_worth_waiting \
	(!I.peer_is_dead && !I.hung_up && !Out.frozen && Out.consumed < Out.written)

inline sending_return() {
#if CLOSE
	/* A close may leave the peer to read on for a moment. How much is unconsumed decides. */
	if
	:: I.call == CLOSING && I.tx == OUT_LANE && !has_unread && is_worth_waiting ->
		step; say(FIN); I.tx = OUT_GRACE; I.owes_summons = 1
	:: true
	fi;
#endif
	if
	:: I.tx != OUT_DONE && (I.tx != OUT_GRACE || I.timed_out) ->
		I.tx = OUT_RESEND;
#if FORKED
		step; I.loses_bytes = (Out.consumed < Out.written);
#endif
		step;
		Out.frozen = (BROKEN != NO_FREEZE);
		I.resent = (BROKEN == NO_RESEND -> Out.written : Out.consumed);
#if BROKEN == EARLY_DONE
		step; say(DONE);
#endif
		if
		:: I.resent < Out.written && !I.ended_reset ->
			do
			:: I.resent < Out.written ->
				step;
				d_step {
					tcp_send(Out.switch_at + I.resent + 1);
					I.resent = (result == BYTE -> I.resent + 1 : Out.written);
					I.error = (result == ECONNRESET -> result : I.error);
					result = 0
				}
			:: else -> break
			od;
			step;
			if
			:: was_reset && BROKEN != NO_REFUSAL -> step; d_step { note_refusal() }
			:: else
			fi
		:: else
		fi;
		I.resent = 0;
		if
		:: Near.linger_zero -> step; Near.linger_zero = 0
		:: else
		fi;
		if
		:: I.fin_due && !I.ended_reset -> step; d_step { tcp_shutdown() }
		:: else
		fi;
		step;
		d_step {
			say(DONE);
			I.tx = OUT_DONE; I.fin_due = 0; I.tcp_news = 1; I.again = 1; I.timed_out = 0;
			I.loses_bytes = (I.kept > 0)
		}
	:: else
	fi
}

/* ---- Waking ---- */

inline ring() {
	step;
	if
	:: !In.rung -> In.rung = 1; step; rings[peer]++
	:: else
	fi
}

inline doorbell_wake() {
#if FUTEX
	step;
	if
	:: In.futex ->
		In.futex = 0;
		step;
		locals[peer].call = (locals[peer].call == ASLEEP -> WAITING : locals[peer].call)
	:: else
	fi;
#endif
#if DOORBELL
	step;
	if
	:: In.bell -> In.bell = 0; step; In.news = 1; ring()
	:: else
	fi;
#endif
	I.owes_wake = 0
}

/* check_idle runs while bytes lie unread or a FIN is due, but changes something only if it finds the mark. */
#define checks_idle	(OUST && BROKEN != NO_IDLE_CHECK && !I.returning && I.tx == OUT_LANE && \
			 (Out.consumed < Out.written || I.fin_due) && shows_mark(peer))
#define has_deadline	(I.tx == OUT_GRACE || (I.rx == IN_REPLAY && I.peer_is_dead))
#define has_timer	(I.tx == OUT_DRAINING || has_deadline || checks_idle)
#define has_duty	(!is_over && (Out.summoned || (Near.has_event && needs_watching) || has_timer))
#define service_wakes	(has_duty && (BROKEN != TRUST_FUTEX || Out.futex))
#define is_resting	(I.call == IDLE || I.call == ASLEEP || I.call == GONE || I.call == ORPHANED)

/* ---- An end ---- */

/* Sets result and value. */
inline local_receive() {
	if
	:: uses_kernel || tcp_unread ->
		step;
		d_step { tcp_recv(); I.queued = I.queued - (I.queued > 0) }
	:: I.rx == IN_KEPT && !tcp_left && I.kept ->
		I.kept--;
#if OUST
		/* The step that ends this call restores the option. */
		Near.linger_zero = Near.linger_zero && I.kept;
#endif
		result = BYTE; value = In.switch_at + I.arrived - I.kept
	:: I.rx == IN_LANE && !tcp_left && lane_unread ->
		step;
		if
		:: !In.frozen -> In.consumed++; I.at++; result = BYTE; value = In.switch_at + I.at
		:: else
		fi
	:: else -> result = (stream_has_ended -> END : 0)
	fi;
	if
	:: result == END && I.error == ECONNRESET -> result = I.error; I.error = 0
	:: else
	fi
}

/* Sets result. */
inline local_send() {
	if
	:: I.error -> result = I.error; I.error = 0
	:: !I.error && I.ended_reset -> result = EPIPE
	/* TCP takes one more write for a peer that has closed. */
	:: !I.error && !I.ended_reset && shows_ending && I.hung_up ->
		I.ended_reset = 1; I.error = EPIPE; result = BYTE
	:: else ->
		if
		:: I.tx == OUT_TCP || I.tx == OUT_DONE ->
			step;
			d_step { tcp_send(Mine.sent + 1); I.tcp_news = 1 }
		:: I.tx == OUT_LANE ->
			step;
			if
			:: Out.sealed || Out.written - Out.consumed == LANE_SIZE -> I.requested = 1
			:: else -> Out.written++; I.owes_wake = 1; result = BYTE
			fi
		:: else
		fi
	fi
}

inline forget_all() {
	forget_lane();
	I.tx = OUT_DONE; I.rx = IN_DONE;
	I.resent = 0; I.peer_is_dead = 0; I.requested = 0; I.unlinks = 0; I.returning = 0;
	I.timed_out = 0; I.ended_reset = 0; I.owes_wake = 0; I.owes_summons = 0; I.again = 0;
	Out.futex = 0; Out.bell = 0; Out.summoned = 0; Near.has_event = 0
}

#define bytes_allowed	(me == 0 -> BYTES0 : BYTES1)
#define has_shim	(!Mine.is_raw)
#define sees_mark	(shows_mark(1) && BROKEN != IGNORE_MARK)
/* rest_sign_due, for end 1. */
#define has_sign	(locals[1].tx == OUT_DONE && (locals[1].rx == IN_KEPT || locals[1].rx == IN_DONE) && \
			 (has_taken_rest || BROKEN == HASTY_SIGN))

proctype side(bit me) {
	byte first;	/* These two are for rest_put_back. */
	bit resets;
	bit was_engaged;	/* When this end was killed. */

	atomic {
		skip;

		/* Between calls. The program begins one, or the service thread runs. */
idle:		I.call = IDLE;
		Mine.promised = Mine.sent;
		step;
		if
		:: Mine.sent < bytes_allowed && !Mine.ended && !Mine.was_told ->
			I.call = SENDING;
			Mine.may_reset = Mine.may_reset || (Far.closed && fin_is_stuck(peer))
		:: !Mine.finished -> I.call = RECEIVING
		:: MOVING && I.rx == IN_TCP && !I.may_be_ready -> I.may_be_ready = 1; I.call = SERVING
		:: may(RETURN) && !I.returning && !is_over -> I.requested = 1; I.call = SERVING
		:: may(UNLINK) && has_shim && !is_over ->
			I.requested = 1; I.unlinks = 1; Mine.is_raw = 1; I.call = SERVING
#if HALF_CLOSE
		:: may(HALF_CLOSE) && !Mine.ended ->
			Mine.ended = 1; I.call = SERVING;
			if
			:: I.tx == OUT_DONE -> step; d_step { tcp_shutdown() }
			:: else -> I.fin_due = 1; I.tcp_news = 1
			fi
#endif
		/* The socket stays open for as long as an ousted owner has it too. */
		:: may(CLOSE) && (me || !ousted_owner_remains) ->
			d_step { note_end(); I.requested = 1; I.call = CLOSING }
		:: may(HAND_OVER) && has_shim -> I.call = HANDING; I.requested = 1
#if OUST
		/* The compare-and-swap of take_hold. From here on, this is the forked process. */
		:: me == 0 && ousting == UNOPPOSED && !is_over && !I.loses_bytes && !Out.dead ->
			d_step { ousting = HOLD_LOST; forget_all(); I.call = SERVING; Mine.is_raw = 1 };
			goto will
#endif
#if DOORBELL
		/* News for another lane shares the doorbell. */
		:: (DOORBELL >> peer & 1) && !rings[peer] -> I.call = SERVING; ring(); goto idle
#endif
		:: !is_over && (Out.summoned || Near.has_event || has_timer) ->
			I.call = SERVING;
serve:			I.tcp_news = I.tcp_news || Near.has_event;
			I.requested = I.requested || I.tx == OUT_DRAINING;
			I.timed_out = has_deadline && I.tx != OUT_DRAINING;
			Near.has_event = 0; Out.summoned = 0;
#if OUST
			if
			:: checks_idle -> look_for_ousting()
			:: else
			fi
#endif
		:: else -> goto idle
		fi;

		/* local_step, with which every call begins. */
update:		I.again = 0;
		if
		:: is_over -> goto tell
		:: else
		fi;
		if
		:: I.rx != IN_DONE && (I.tcp_news || I.rx != IN_LANE || tcp_left) -> look_at_kernel()
		:: else
		fi;
#if KILL
		if
		:: follows_peer && !I.peer_is_dead && (KILL >> peer & 1) ->
			step;
			if
			:: In.dead -> I.peer_is_dead = 1; I.tcp_news = 1; goto update
			:: else
			fi
		:: else
		fi;
#endif
		if
		:: follows_peer -> look_at_peer()
		:: else
		fi;
#if MOVING
		if
		:: I.rx == IN_TCP && I.may_be_ready && !I.returning ->
			step; say(READY); I.rx = IN_READY; goto update
		:: I.rx == IN_READY && (I.peer_state & SWITCHED) ->
			I.tcp_until = In.switch_at; I.rx = IN_LANE; I.again = 1
		:: else
		fi;
#endif
		/* has_stray_bytes never accuses an honest peer. */
#if OUST
		I.peer_is_ousted = I.peer_is_ousted || (I.peer_state & OUSTED);
		if
		:: I.rx == IN_LANE && I.queued > tcp_left && !In.frozen ->
			look_for_ousting();
			assert(I.peer_is_ousted || In.dead || was_reset)
		:: else
		fi;
#else
		assert(I.rx != IN_LANE || I.queued <= tcp_left || I.peer_is_dead || In.frozen);
#endif
		I.ended_peer = I.ended_peer || (I.rx == IN_LANE && (I.peer_state & FIN));
		if
		:: !I.returning &&
		   (I.requested || I.peer_is_dead || I.peer_is_ousted || I.sealed || I.kernel_has_ended) ->
			I.returning = 1; I.requested = 1; I.owes_wake = 1;
			I.owes_summons = !I.sealed && I.call != CLOSING;
			step; In.sealed = 1;
			step; Out.sealed = 1;
			goto update
		:: I.returning -> sending_return(); receiving_return()
		:: else -> sending_step()
		fi;
		if
		:: I.again -> goto update
		:: else
		fi;
tell:		if
		:: I.owes_wake -> doorbell_wake()
		:: else
		fi;
		if
		:: I.owes_summons && BROKEN != NO_SUMMONS -> step; In.summoned = 1
		:: else
		fi;
		I.owes_summons = 0;

		/* The rest of the call. */
		if
		:: I.call == SERVING -> goto idle
		:: I.call == SENDING ->
			local_send();
			d_step { check_send(); result = 0; I.call = SERVING };
			if
			:: I.tx == OUT_LANE && !I.requested -> goto tell
			:: else -> goto update
			fi
		:: I.call == RECEIVING || I.call == WAITING ->
			local_receive();
			if
			/* The end of file does not stand if the resend of our bytes is refused. */
			:: result == END && I.rx == IN_TCP && I.tx == OUT_LANE && BROKEN != HASTY_END ->
				result = 0;
				goto update
			:: else
			fi;
			d_step { check_receive(); value = 0 };
			if
			:: result == BYTE && I.tx != OUT_DONE && Out.tcp_read != Far.taken ->
				result = 0;
				step; Out.tcp_read = Far.taken;
				goto idle
			:: else
			fi;
			if
			:: result || !may(FUTEX | DOORBELL) || uses_kernel -> result = 0; goto idle
			/* A frozen lane has refused the bytes that the last look had found. */
			:: !result && I.rx == IN_LANE && !tcp_left && lane_unread -> goto update
			:: else
			fi;
#if FUTEX || DOORBELL
			/* A thread that has only just asked to be woken looks once more. */
			I.call = WAITING;
			step;
			if
			:: may(FUTEX) && !Out.futex || may(DOORBELL) && !Out.bell ->
				step;
				Out.futex = may(FUTEX); Out.bell = may(DOORBELL);
				if
				:: BROKEN != NO_SECOND_LOOK -> goto update
				:: else
				fi
			:: else
			fi;
sleep:			step;
			if
			:: may(FUTEX) && !Out.futex -> goto update
			:: else -> I.call = ASLEEP
			fi;
			do
			:: step;
				if
				:: I.call == WAITING -> goto update
				:: service_wakes -> I.call = WAITING; goto serve
				:: rings[me] -> I.call = WAITING; break
				:: else
				fi
			od;
			/* doorbell_answer */
			rings[me] = 0;
#if BROKEN == LATE_RUNG
			step; I.again = Out.news; Out.news = 0;
			step; Out.rung = 0;
#else
			step; Out.rung = 0;
			step; I.again = Out.news; Out.news = 0;
#endif
			if
			:: I.again -> goto update
			:: else -> goto sleep
			fi
#endif
#if HAND_OVER
		:: I.call == HANDING ->
			assert(is_over);
			if
			:: I.error && BROKEN != FORGET_ERROR -> abandon()
			:: else
			fi;
			I.error = 0; Mine.is_raw = 1;
			goto idle
#endif
#if CLOSE
		:: I.call == CLOSING ->
			if
			:: I.tx == OUT_GRACE -> step; goto serve
			:: else -> assert(is_over); goto close
			fi
#endif
		fi;

#if KILL
		/* The kernel marks the robust futex, and then closes the process's fds. */
killed:		note_end();
		d_step {
			/* The byte of a receive that has not returned may count as unread. */
			Theirs.may_reset = Theirs.may_reset ||
					   (I.call == RECEIVING && Out.tcp_read != Far.taken);
			was_engaged = FORKED && me == 0 && !is_over;
			forget_all();
			I.error = (BROKEN == LOSE_ERROR -> 0 : I.error);
			Out.dead = 1; I.call = CLOSING; first = 0; resets = 0
		};
#if FORKED
		if
		:: me == 0 ->
			Theirs.must_reset = 0;
			Mine.ended = Near.shut || (Out.state & FIN);
			turn[me]?RUN;
			In.summoned = 1; I.call = ORPHANED; Mine.is_raw = 1;
			/* await_owner, when the forked process first uses the socket. */
			turn[me]?RUN;
			I.call = SERVING;
			Near.marked = Near.marked || was_engaged;
			turn[me]?RUN;
			I.loses_bytes = I.loses_bytes || (was_engaged && (SIGNS -> !has_sign : sees_mark));
			was_engaged = 0;
			I.loses_bytes = I.loses_bytes && BROKEN != NO_WILL;
			goto will
		:: else
		fi;
#endif
#endif
close:		step;
		d_step {
			note_close();
			tcp_close();
			forget_all();
			In.summoned = In.summoned || Out.dead;
			I.call = GONE; I.error = 0; I.fin_due = 0; I.loses_bytes = 0;
			Mine.ended = 1; Mine.finished = 1; Mine.may_reset = 0; Mine.must_reset = 0
		};
end:		false;

#if FORKED
		/* flow_carry_out_will */
will:		turn[me]?RUN; Near.linger_zero = 0;
		turn[me]?RUN;
		d_step {
			if
			:: I.loses_bytes -> flow_reset(); note_end(); note_close()
			:: !I.loses_bytes && I.fin_due -> tcp_shutdown(); Mine.ended = 1
			:: else
			fi;
			I.loses_bytes = 0; I.fin_due = 0
		};
		goto idle
#endif
	}
}

/* ---- The scheduler ---- */

#define is_owed		(!Mine.finished && (Mine.got < Theirs.sent || Theirs.ended))
#define sleeps_on	(I.call == ASLEEP && !service_wakes && !rings[me])
#define waits_on_tcp	(I.call == IDLE && is_over && !tcp_readable)

/* Checks that the end "me" is not waiting in vain, and then makes its peer "me". */
inline check_waiting() {
	/* A stopped peer holds back no byte whose send has returned, unless it is resending. */
	assert(!sleeps_on || Mine.got >= Theirs.promised || locals[peer].tx == OUT_RESEND || In.dead);
	is_asleep = is_owed && sleeps_on;
	is_on_tcp = is_owed && waits_on_tcp;
	me = peer;
	/* No wake-up is lost. A reader off the lane may wait for the peer's service thread. */
	assert(!is_resting || !is_asleep);
	assert(!is_resting || !is_on_tcp || has_duty || I.call == ORPHANED);
	is_asleep = 0; is_on_tcp = 0
}

/* For the trail of a violation. */
inline describe(e) {
	printf("end %d: %e %e %e, state %d, lane %d/%d, flags %d%d, TCP %d/%d/%d, sent %d got %d%c", e,
	       locals[e].call, locals[e].tx, locals[e].rx, slot[e].state, slot[e].consumed,
	       slot[e].written, slot[e].sealed, slot[e].frozen, socket[e].taken, socket[e].arrived,
	       socket[e].put, program[e].sent, program[e].got, (e -> '\n' : '\t'))
}

init {
	bit me, is_asleep, is_on_tcp;

	atomic {
		do
		:: true ->
			I.call = IDLE;
#if MOVING
			I.tx = OUT_TCP; I.rx = IN_TCP;
#else
			I.tx = OUT_LANE; I.rx = IN_LANE;
			Out.state = READY | SWITCHED | BORROWED; I.peer_state = Out.state;
			Near.linger_zero = (BROKEN != NO_LINGER);
#endif
			run side(me);
			if
			:: me == 0 -> me = 1
			:: else -> me = 0; break
			fi
		od
	};
	do
	:: atomic {
		d_step {
			check_waiting(); check_waiting();
			describe(0); describe(1)
		};
end:		if
		:: turn[0]!RUN
		:: turn[1]!RUN
#if OUST
		/* take_hold, up to its compare-and-swap. The owner may run meanwhile. */
		:: ousting == UNUSED && !is_over && !Out.dead -> Near.marked = 1; ousting = MARKED
		:: ousting == MARKED && !sees_mark -> ousting = UNOPPOSED
		/* step_down, if the ousted owner runs again. */
		:: ousting == HOLD_LOST -> In.sealed = 1; ousting = SEALED_IN
		:: ousting == SEALED_IN -> Out.sealed = 1; ousting = SEALED_OUT
		:: ousting == SEALED_OUT ->
			Out.state = Out.state | (Out.state & DONE -> 0 : OUSTED); ousting = SAID_OUSTED
		:: ousting == SAID_OUSTED -> In.frozen = 1; In.summoned = 1; ousting = OWNER_GONE
#endif
#if KILL & 1
		:: !was_killed && ousted_owner_remains ->
			was_killed = 1; Out.dead = 1; In.summoned = 1; ousting = OWNER_GONE
		:: !was_killed && !was_ousted && locals[0].call != GONE -> was_killed = 1; turn[0]!DIE
#endif
#if KILL & 2
		:: !was_killed && locals[1].call != GONE -> was_killed = 1; turn[1]!DIE
#endif
		fi
	}
	od
}
