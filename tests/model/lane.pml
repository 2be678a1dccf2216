/*
 * The state machine of docs/lanes.md: two ends, TCP and a link. tests/model.sh runs it.
 *
 * Each step is one end doing a duty, which happens sooner or later, or making a choice, which need
 * not happen at all. When neither end has a duty left, at_rest() checks that nobody is waiting.
 *
 * BYTES0 and BYTES1 are how much each program may write. HALF_CLOSE, CLOSE, HAND_OVER, KILL, LEAVE and
 * EAGER add choices, DOUBT lets an end pause without a proof of its own, and PLAIN takes Sidelane away from end 1. BROKEN names a rule to break.
 *
 * Left out: full buffers and credits, what the nonces and claims contain, the proof's rounds and
 * vouching (an end may become sure only if its peer is real), the "reset" frame (an
 * abortive close just resets TCP), which end's FIN goes first, and the wait for a dead peer's
 * disconnect.
 */

#ifndef BYTES0
#define BYTES0 2
#endif
#ifndef BYTES1
#define BYTES1 1
#endif

#define NO_RESEND		1	/* A return goes on from the first byte never sent. */
#define NO_SKIP			2	/* The overlap is not dropped. */
#define NO_LINGER		3	/* A kill sends FIN although bytes are held. */
#define TRUST_CLAIM		4	/* A claim that holds is taken for a proof. */
#define RECORD_AFTER_CLOSED	5	/* An end that has heard "closed" writes its record. */
#define NO_LAST_ACK		6	/* A closer does not say how much it has consumed. */
#define TRUST_ANY_PEER		7	/* A closer trusts its word to a peer that never was UP. */
#define CLOSE_IN_EXPECT		8	/* The socket closes while a move record may come. */
#define CLOSE_IN_OVERLAP	9	/* The socket closes before the overlap is gone. */
#define LATE_FIN		10	/* A closer holds its FIN back while it waits for a record. */
#define FORGET_RESET		11	/* A reset met in EXPECT counts as the stream's end. */
#define HAND_OVER_CUT		12	/* A socket is handed over as it is when receiving is CUT. */
#define EARLY_SETTLE		13	/* An end settles once its bytes have arrived, read or not. */
#define STAY_SETTLED		14	/* A send leaves an end settled. */
#define IGNORE_UNREAD		15	/* "Quiet" counts although it leaves bytes unacknowledged. */
#define LONE_LEAVE		16	/* An end that has only said "leave" writes no record. */
#define ACK_AFTER_LEAVE		17	/* An acknowledgement counts after "leave". */
#ifndef BROKEN
#define BROKEN 0
#endif

mtype = {
	SEEKING, MEETING, UP, QUITTING, DOWN,			/* phase */
	TCP, HELD, SWITCHED, LANE, RESEND,			/* sending */
	EXPECT, OVERLAP, CUT,					/* receiving, with TCP and LANE */
	RUNNING, HANDING, FOREIGN, CLOSING, GONE,		/* who has the socket */
	Byte, Move, Return, Fin, Rst,				/* in TCP */
	Meet, Quit, End, Closed, Quiet, Leave			/* on the link, with Byte */
};

/* The five frames of a meeting, in order. */
#define INTRO	1
#define CLAIM	2
#define PAUSE	3
#define READY	4
#define GO	5

typedef Side {
	mtype phase = SEEKING;
	mtype sending = TCP;
	mtype receiving = TCP;
	mtype owner = RUNNING;
	byte said, heard;	/* The last of the five frames. */

	/* Bytes are numbered from 1, so each count is also the number of the last byte. */
	byte written;		/* Accepted from the program. */
	byte sent;		/* Put into TCP or the link. */
	byte paused;		/* What our Pause gave. */
	byte consumed;		/* Read by the program. */
	byte kept;		/* What the peer's Pause gave, plus what came on the link. */
	byte skipped;		/* Where TCP stands in OVERLAP. */

	bit ended;		/* The program will write no more. */
	bit linked, was_up;
	bit sure;		/* It has had a proof, or needs none. */
	bit said_end, said_closed;
	bit heard_quit, heard_end, heard_closed;
	bit said_quiet;		/* Since the program last wrote or read. */
	bit settled;		/* A kill sends FIN. */
	bit heard_quiet;	/* It acknowledged all that we wrote, and no byte has followed it. */
	bit said_leave, heard_leave;
	byte left_at;		/* What we had consumed when we said "leave". */
	bit word_arrived;	/* A closer knows that no record will come. */
	bit fin_sent, rst_sent, rst_arrived
};

Side side[2];

/* What is on its way to an end or unread there. Neither ever fills. */
chan tcp[2] = [BYTES0 + BYTES1 + 3] of { mtype, byte };
chan link[2] = [2 * (BYTES0 + BYTES1) + 8] of { mtype, byte };

bit link_down;		/* An end has stopped the link, or has found it dead. */
bit link_failed;	/* It died by itself. */
bit violence;		/* There was a kill, an abortive close or a hand-over time-out. */

/* These are zero between steps. */
bit me, other_idle;
bit must_leave;		/* The step ends with giving up or returning. */
bit saw_record;
mtype must_close;	/* The step ends with closing the socket, by Fin or Rst. */
mtype kind;
byte value;

#define peer	(1 - me)
#define I	side[me]
#define Peer	side[peer]

#define has_program(e)	(side[e].owner == RUNNING || side[e].owner == FOREIGN)
#define has_closed(e)	(side[e].owner == CLOSING || side[e].owner == GONE)
#define has_kept	(I.receiving == LANE || I.receiving == OVERLAP || I.receiving == CUT)
#define overlap_gone	(I.receiving == OVERLAP && I.skipped == I.consumed)
#define all_in_kernel	(I.phase == DOWN && I.sending == TCP)

/* What a read would give, if no byte. */
#define kept_all_read	(has_kept && I.consumed == I.kept)
#define at_end		(I.receiving == TCP && tcp[me]?[Fin, _] || kept_all_read && I.heard_end)
#define at_error \
	(I.receiving == TCP && tcp[me]?[Rst, _] || kept_all_read && !I.heard_end && I.receiving == CUT)

/* The only grounds for an error. The second is a write to a peer that closed without reading it. */
#define error_allowed	(violence || (has_closed(peer) && Peer.consumed < I.written))

/* The least that SO_LINGER {1, 0} has to cover. */
#define linger_zero \
	(I.sending == LANE -> I.said_leave || (!I.settled && Peer.consumed < I.written) : I.sent < I.written)

/* ---- TCP and the link ---- */

inline drain(queue) {
	do
	:: queue?_, _
	:: empty(queue) -> break
	od
}

/* Anything but a FIN resets a closed socket, as does closing it with something unread. */
inline put(what, number) {
	if
	:: Peer.owner == GONE -> Peer.rst_sent = (Peer.rst_sent || what != Fin)
	:: else -> assert(!I.fin_sent); tcp[peer]!what, number
	fi
}

inline put_fin() {
	if
	:: !I.fin_sent -> put(Fin, 0); I.fin_sent = 1
	:: else
	fi
}

inline say(what, number) {
	if
	:: !link_down -> link[peer]!what, number
	:: else
	fi
}

/*
 * A frame is heard as it arrives, so whatever is still queued is lost. The peer may go on hearing
 * ours until it notices.
 */
inline stop_link() {
	link_down = 1;
	I.linked = 0;
	drain(link[me])
}

/* Fields that no longer matter are cleared here and elsewhere, which keeps the search small. */
inline go_down() {
	stop_link();
	Peer.was_up = 0;
	I.phase = DOWN;
	I.said_quiet = 0; I.settled = 0; I.heard_quiet = 0;
	if
	:: Peer.phase == DOWN -> I.heard_closed = 0; Peer.heard_closed = 0
	:: else
	fi;
	I.kept = (I.receiving == TCP -> 0 : I.kept);
	I.sure = 0; I.said = 0; I.heard = 0; I.heard_quit = 0; I.paused = 0; I.said_end = 0; I.said_closed = 0
}

inline close_socket() {
	if
	:: must_close == Rst || (len(tcp[me]) > 0 && !tcp[me]?[Fin, _]) -> I.rst_sent = 1
	:: else -> put_fin()
	fi;
	drain(tcp[me]);
	go_down();
	I.owner = GONE; I.ended = 1;
	I.sending = TCP; I.receiving = TCP;
	I.sent = 0; I.kept = 0; I.skipped = 0; I.heard_end = 0; I.word_arrived = 0; I.rst_arrived = 0
}

/* The kernel reports a reset once. After we have looked, the socket shows an end of file. */
inline take_reset() {
	tcp[me]?Rst, _;
	tcp[me]!Fin, 0
}

/* ---- Giving up and returning ---- */

inline write_return() {
	if
	:: !I.heard_closed || BROKEN == RECORD_AFTER_CLOSED -> put(Return, I.sent)
	:: else
	fi
}

inline start_resend() {
	I.sending = (I.sent < I.written -> RESEND : TCP)
}

/* Gives up a move, or does steps 1 and 2 of a return. */
inline leave() {
	if
	:: I.phase == UP ->
		/*
		 * Acknowledgements lag, so any offset that the peer's program has passed may be the
		 * last. But an exact one comes before "closed".
		 */
		if
		:: I.heard_leave -> I.sent = (BROKEN == ACK_AFTER_LEAVE -> Peer.consumed : Peer.left_at)
		:: !I.heard_leave && BROKEN != NO_RESEND ->
			I.sent = Peer.consumed;
			do
			:: I.sent > I.paused && (!I.heard_closed || BROKEN == NO_LAST_ACK) -> I.sent--
			:: break
			od
		:: else
		fi;
		/*
		 * A peer that is QUITTING has written its record and yet takes frames, so the word
		 * counts only if the peer has said something since it was UP.
		 */
		if
		:: Peer.heard_closed && (Peer.was_up || BROKEN == TRUST_ANY_PEER) -> I.word_arrived = 1
		:: true
		fi;
		if
		:: I.said_leave && (I.heard_leave || BROKEN == LONE_LEAVE) && !saw_record ->
			/* It may or may not know that its own word has arrived. */
			if
			:: I.receiving == LANE && Peer.heard_leave -> I.receiving = OVERLAP; I.skipped = I.left_at
			:: true
			fi
		:: else -> write_return()
		fi;
		go_down()
	:: I.phase != UP && I.said < PAUSE -> go_down()
	:: I.phase != UP && I.said >= PAUSE && I.said < GO -> say(Quit, 0); I.phase = QUITTING
	:: I.phase != UP && I.said == GO -> write_return(); I.phase = QUITTING
	fi;
	start_resend()
}

/* ---- Duties ---- */

/* Promise 1. A record that reaches a program fails here too, against promise 2 or 3. */
inline program_reads() {
	if
	:: has_program(me) && I.receiving == TCP && len(tcp[me]) > 0 && !at_end && !at_error ->
		tcp[me]?kind, value;
		assert(kind == Byte && value == I.consumed + 1);
		I.consumed++
	:: has_program(me) && has_kept && I.consumed < I.kept ->
		I.consumed++;
		I.said_quiet = 0; I.settled = 0
	fi
}

/* A reset takes any time to arrive, and destroys what has not been read by then. */
inline reset_arrives() {
	Peer.rst_sent && !I.rst_arrived && I.owner != GONE ->
	drain(tcp[me]);
	tcp[me]!Rst, 0;
	I.rst_arrived = 1
}

inline meet() {
	if
	:: I.phase == SEEKING && !link_down -> I.phase = MEETING; I.linked = 1
	:: I.phase == MEETING && I.heard >= I.said && I.said < PAUSE - 1 ->
		I.said++;
		say(Meet, 0)
	:: I.phase == MEETING && I.heard >= CLAIM && I.said == CLAIM && !I.ended && I.sending != RESEND ->
		I.said = PAUSE; I.sending = HELD; I.paused = I.sent;
#ifndef PLAIN
		if
		:: I.sure = 1
#ifdef DOUBT
		:: true
#endif
		fi;
#endif
		say(Meet, I.paused)
	:: I.phase == MEETING && I.heard >= PAUSE && I.said == PAUSE && I.consumed == I.kept ->
		I.said = READY; I.receiving = EXPECT;
		say(Meet, 0)
	:: I.phase == MEETING && I.heard >= READY && I.said == READY &&
	   (I.sure || I.receiving == LANE || BROKEN == TRUST_CLAIM) ->
		I.sure = 0;
		put(Move, 0);
		I.said = GO; I.sending = SWITCHED;
		say(Meet, 0)
	:: I.phase == MEETING && I.heard == GO && I.said == GO && I.receiving == LANE ->
		I.phase = UP; I.sending = LANE;
#ifdef CLOSE
		I.was_up = (Peer.phase != DOWN)
#endif
	:: I.phase == QUITTING &&
	   (!I.linked || (len(link[peer]) == 0 && (I.heard == GO || I.heard_quit))) -> go_down()
	fi
}

#define lane_frames_count	(I.receiving == EXPECT || I.receiving == LANE)

inline hear() {
	I.linked && len(link[me]) > 0 ->
	link[me]?kind, value;
	if
	:: kind == Meet ->
		I.heard++;
		I.kept = (I.heard == PAUSE -> value : I.kept)
	:: kind == Quit ->
		I.heard_quit = 1;
		I.receiving = (I.receiving == EXPECT -> TCP : I.receiving);
		must_leave = 1
	:: kind == Byte && lane_frames_count -> assert(value == I.kept + 1); I.kept++; I.heard_quiet = 0
	:: kind == Quiet -> I.heard_quiet = (value == I.written || BROKEN == IGNORE_UNREAD)
	:: kind == End && lane_frames_count -> I.heard_end = 1
	:: kind == Leave -> I.heard_leave = 1
	:: kind == Closed -> I.heard_closed = 1
	:: else
	fi
}

inline send() {
	if
	:: I.sending == LANE && I.sent < I.written -> I.sent++; say(Byte, I.sent)
	:: I.sending == LANE && I.sent == I.written && I.ended && !I.said_end && !I.said_leave ->
		I.said_end = 1;
		say(End, 0)
	/* "Closed" may overtake bytes that wait for room, so it does not end the stream. */
	:: I.sending == LANE && I.owner == CLOSING && !I.said_closed && !I.said_leave ->
		I.said_closed = 1;
		say(Closed, 0)
	:: I.sending == RESEND -> I.sent++; put(Byte, I.sent); start_resend()
	/* A closer's FIN does not wait for the record that its socket stays open for. */
	:: I.sending == TCP && I.ended && !I.fin_sent && I.owner != GONE &&
	   (I.phase == QUITTING || I.phase == DOWN) && !(BROKEN == LATE_FIN && I.owner == CLOSING) ->
		put_fin()
	fi
}

/* The peer has heard our "leave", and has written no record. */
#define went_on	(I.said_leave && (tcp[me]?[Byte, _] || (tcp[me]?[Fin, _] && I.consumed == I.kept)))

/* Looks at the head of TCP. All but a move record ends a move, and provokes a return. */
inline watch_tcp() {
	if
	:: I.receiving == EXPECT && tcp[me]?[Move, _] -> tcp[me]?_, _; I.receiving = LANE
	:: I.receiving == EXPECT && tcp[me]?[Rst, _] ->
		take_reset();
		I.kept = I.consumed; I.heard_end = 0;
		I.receiving = (BROKEN == FORGET_RESET -> TCP : CUT);
		must_leave = 1
	:: I.receiving == EXPECT && (tcp[me]?[Byte, _] || tcp[me]?[Fin, _]) ->
		I.receiving = TCP;
		must_leave = 1
	:: I.receiving == LANE && tcp[me]?[Return, _] ->
		tcp[me]?_, value;
		I.skipped = (BROKEN == NO_SKIP -> I.consumed : value);
		I.receiving = OVERLAP;
		saw_record = 1; must_leave = 1
	:: I.receiving == LANE && went_on ->
		I.receiving = OVERLAP; I.skipped = I.left_at;
		must_leave = 1
	:: (I.receiving == LANE || I.receiving == OVERLAP) && tcp[me]?[Rst, _] ->
		take_reset();
		I.receiving = CUT; I.skipped = 0;
		must_leave = 1
	:: I.receiving == LANE && (tcp[me]?[Byte, _] || tcp[me]?[Fin, _]) && !went_on ->
		I.receiving = CUT;
		must_leave = 1
	/* The rule above stands for a wait for the disconnect that runs out. */
	:: I.phase == UP && I.owner == RUNNING && I.heard_quiet && !I.heard_closed && !I.said_leave &&
	   !I.heard_leave && I.consumed == I.kept && tcp[me]?[Fin, _] ->
		assert(Peer.consumed == I.written);
		I.sending = TCP; I.receiving = TCP; I.heard_end = 0;
		go_down()
	:: I.receiving == OVERLAP && I.skipped < I.consumed && tcp[me]?[Byte, _] ->
		tcp[me]?_, _;
		I.skipped++
	:: overlap_gone && I.consumed >= I.kept ->
		I.receiving = TCP; I.skipped = 0; I.kept = 0; I.heard_end = 0
	fi
}

/* Nothing of ours can reach the socket any more. */
#define may_close \
	(I.receiving == TCP || I.receiving == CUT || overlap_gone || I.word_arrived || \
	 (BROKEN == CLOSE_IN_EXPECT && I.receiving == EXPECT) || \
	 (BROKEN == CLOSE_IN_OVERLAP && I.receiving == OVERLAP))

inline let_go() {
	if
	:: I.owner == CLOSING && all_in_kernel && may_close -> must_close = Fin
	:: I.owner == HANDING && all_in_kernel && I.ended == I.fin_sent &&
	   (I.receiving == TCP || overlap_gone || (BROKEN == HAND_OVER_CUT && I.receiving == CUT)) ->
		assert(!(tcp[me]??[Move, _]) && !(tcp[me]??[Return, _]));
		I.owner = FOREIGN;
		I.receiving = TCP; I.skipped = 0; I.kept = 0; I.heard_end = 0
	:: I.owner == HANDING && I.receiving == CUT && BROKEN != HAND_OVER_CUT ->
		assert(error_allowed);
		must_close = Rst
	fi
}

inline duty() {
	if
	:: program_reads()
	:: reset_arrives()
	:: meet()
	:: hear()
	:: send()
	:: watch_tcp()
	:: let_go()
	:: I.linked && link_down -> stop_link(); must_leave = 1
	/* The deadline of a move, and a closer whose peer has consumed all or makes no progress. */
	:: I.phase == SEEKING || I.phase == MEETING || (I.phase == UP && (I.owner != RUNNING || I.said_leave)) ->
		must_leave = 1
	fi
}

/* ---- Choices ---- */

inline choice() {
	if
	:: has_program(me) && !I.ended && I.written < (me == 0 -> BYTES0 : BYTES1) ->
		I.written++;
		I.said_quiet = 0; I.heard_quiet = 0;
		I.settled = (I.settled && BROKEN == STAY_SETTLED);
		if
		:: I.sending == TCP -> I.sent++; put(Byte, I.sent)
		:: else
		fi
	:: I.phase == UP -> must_leave = 1
	:: I.linked && !link_down && I.phase != UP ->
		/* The link dies. For an end that is UP, this is the return above. */
#ifdef HAND_OVER
		link_failed = (I.said >= PAUSE);
#endif
		stop_link();
		must_leave = 1
#ifdef EAGER
	:: I.sending == TCP && (I.phase == SEEKING || I.phase == MEETING) -> I.sending = HELD
	:: I.sending == HELD && I.said < PAUSE -> start_resend()
#ifdef DOUBT
	:: I.sending == HELD && I.said == CLAIM && I.sent < I.written -> I.sent++; put(Byte, I.sent)
#endif
#endif
#ifdef LEAVE
	:: I.phase == UP && I.receiving == LANE && !I.said_leave ->
		I.said_leave = 1; I.left_at = I.consumed; I.said_quiet = 0; I.settled = 0;
		say(Leave, 0)
#endif
#ifdef HALF_CLOSE
	:: has_program(me) && !I.ended -> I.ended = 1; must_leave = (I.said < PAUSE)
#endif
#ifdef CLOSE
	:: has_program(me) -> I.owner = CLOSING; I.ended = 1; must_leave = (I.said < PAUSE)
#endif
#ifdef HAND_OVER
	:: I.owner == RUNNING -> I.owner = HANDING; must_leave = 1
#endif
#ifdef KILL
	:: I.phase == UP && I.owner == RUNNING && I.sent == I.written && !I.said_quiet && !I.said_leave &&
	   !violence ->
		I.said_quiet = 1;
		say(Quiet, I.consumed)
	:: I.said_quiet && (BROKEN == EARLY_SETTLE -> Peer.kept : Peer.consumed) == I.written -> I.settled = 1
	:: I.owner != GONE && !violence ->
		violence = 1;
		must_close = (linger_zero && BROKEN != NO_LINGER -> Rst : Fin)
	/* An abortive close, or a hand-over that runs out of time early. */
	:: I.owner != GONE && !violence -> violence = 1; must_close = Rst
#endif
#ifdef PLAIN
	/* A stranger answers on the link. It knows the stream and says anything, but cannot write to TCP. */
	:: me == 0 && I.linked && I.heard < GO && len(link[0]) == 0 ->
		link[0]!Meet, (I.heard + 1 == PAUSE -> Peer.sent : 0)
#endif
	fi
}

/* ---- Checks ---- */

/* The rest of promise 1, for the end "me". */
inline check_end_of_stream() {
	assert(!(has_program(me) && at_end) || (Peer.ended && I.consumed == Peer.written));
	/* A raw read would take this FIN for the end. */
	assert(!(has_program(me) && I.receiving == LANE && tcp[me]?[Fin, _]) || I.consumed == Peer.written);
	assert(!(has_program(me) && at_error) || error_allowed)
}

#define reader_waits \
	(has_program(me) && !at_end && !at_error && (I.consumed < Peer.written || Peer.ended))

/* Neither end has a duty. Only the long deadlines are left, and no reader may depend on them. */
inline at_rest() {
	if
	:: me = 0
	:: me = 1
	fi;
	assert(!reader_waits);
	if
	:: I.owner == HANDING ->
		/* With a peer that answers, only a Quit or a "leave" that is lost can cost the connection. */
#ifndef PLAIN
		assert((I.receiving == EXPECT && (link_failed || violence)) ||
		       (I.receiving == LANE && I.said_leave && Peer.said_leave));
#endif
		violence = 1;
		must_close = Rst
	/* A peer that has heard "closed" writes no record, whether or not the closer knows. */
	:: I.owner == CLOSING -> must_close = Fin
	:: else
	fi
}

active proctype connection() {
#ifdef PLAIN
	side[1].owner = FOREIGN;
	side[1].phase = DOWN;
#endif
	do
	:: atomic {
		if
		:: me = 0
		:: me = 1
		fi;
		if
		:: check_end_of_stream()
		:: choice()
		:: true ->
			do
			:: duty(); break
			:: else ->
				if
				:: me == 0 -> me = 1; other_idle = 1
				:: me == 1 && other_idle -> at_rest(); break
				:: else -> break
				fi
			od
		fi;
		if
		:: must_leave && I.phase != QUITTING && I.phase != DOWN -> leave()
		:: must_close != 0 -> close_socket()
		:: else
		fi;
		printf("end %d: %e %e, sending %e, receiving %e, said %d heard %d, ", me, I.owner,
		       I.phase, I.sending, I.receiving, I.said, I.heard);
		printf("written %d sent %d consumed %d, link %d, took %e\n", I.written, I.sent,
		       I.consumed, I.linked, kind);
		me = 0; other_idle = 0; must_leave = 0; saw_record = 0; must_close = 0; kind = 0; value = 0
	}
	od
}
