/* Makes each call of a script on the reference and through a puppet, and compares the results. */
#include "lanes/script.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>

struct script script;

void note(const struct end *end, const char *format, ...)
{
	size_t room = sizeof(script.text) - script.length;
	va_list arguments;
	char line[128];

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	snprintf(script.text + script.length, room, "#   %s.%d %s\n", end->name,
		 puppet_number(end->party->puppet), line);
	script.length += strlen(script.text + script.length);
}

void give_up(const char *why)
{
	printf("# The script of seed %u:\n%s", script.first_seed, script.text);
	fflush(stdout);
	ck_abort_msg("SIDELANE_TEST_SEED=%u SIDELANE_TEST_ROUNDS=1: %s", script.first_seed, why);
}

static const char *describe(struct order order, struct answer answer)
{
	static char text[64];
	bool events = order.verb == DO_POLL || order.verb == DO_EPOLL;

	if (answer.error == NO_ANSWER)
		return "no answer";
	if (answer.error)
		snprintf(text, sizeof(text), "%s%s", strerrorname_np(answer.error),
			 answer.signals ? " and SIGPIPE" : "");
	else
		snprintf(text, sizeof(text), events ? "%#lx%s" : "%ld%s", answer.result,
			 answer.garbled ? " wrong bytes" : "");
	return text;
}

/* The reference */

int unread_at(const struct end *end)
{
	int bytes = 0;

	if (end->holder_count)
		ioctl(end->reference, FIONREAD, &bytes);
	return bytes;
}

bool is_readable(const struct end *end)
{
	return obey((struct order){ DO_POLL, end->reference, .flags = READ_EVENTS }).result;
}

/* Whether nothing is on its way from this end of the reference, or to it from a closed peer. */
static bool is_quiet(const struct end *end)
{
	struct tcp_info info;
	socklen_t size = sizeof(info);
	int queued;
	int on = 1;

	if (!end->holder_count)
		return true;
	if (end->peer->holder_count) /* releases a delayed acknowledgement */
		setsockopt(end->peer->reference, IPPROTO_TCP, TCP_QUICKACK, &on, sizeof(on));
	if (ioctl(end->reference, TIOCOUTQ, &queued) ||
	    getsockopt(end->reference, IPPROTO_TCP, TCP_INFO, &info, &size))
		return false;
	if (info.tcpi_state == TCP_CLOSE)
		return true;
	return !queued && (end->peer->holder_count ||
			   (!end->peer->resets && info.tcpi_state == TCP_CLOSE_WAIT));
}

struct answer on_reference(struct end *end, struct order order)
{
	struct answer answer;

	order.fd = end->reference;
	order.offset = order.verb == DO_SEND ? end->party->sent : end->party->received;
	if (order.verb == DO_EPOLL)
		order = (struct order){ DO_POLL, end->reference, .flags = READ_EVENTS };
	answer = obey(order);
	assert_by_polling(is_quiet(end) && is_quiet(end->peer), "the reference settles",
			  usleep(100));
	return answer;
}

/* Comparing */

static void judge(struct end *end, struct order order, struct answer wanted, struct answer got)
{
	bool reset = got.error == ECONNRESET || got.error == EPIPE || got.error == ENOTCONN;

	note(end, "%s(%zu, %#x) = %s", verb_name(order.verb), order.size, order.flags,
	     describe(order, wanted));
	script.is_over |= script.may_reset && reset;
	script.is_over |= script.may_hide_reset && !end->peer->holder_count &&
			  (order.verb != DO_RECV || wanted.result < 0);
	if (script.is_over || (got.result == wanted.result && got.error == wanted.error &&
			       got.signals == wanted.signals && !got.garbled))
		return;
	note(end, "gave %s instead", describe(order, got));
	give_up("a call differs from TCP's");
}

/* A receive may stop sooner than TCP's did, but the next ones must bring the rest. */
static struct answer receive_rest(struct end *end, struct answer wanted, struct answer got)
{
	while (got.result > 0 && got.result < wanted.result && !got.garbled) {
		struct order rest = { DO_RECV, .size = wanted.result - got.result };
		long so_far = got.result;

		got = party_try(end->party, rest);
		if (got.result <= 0)
			note(end, "received only %ld bytes in the next call", so_far);
		else
			got.result += so_far;
	}
	return got;
}

/* Events must be right at the first look, unless a return is putting bytes back on TCP. */
static struct answer look_again(struct end *end, struct order order, struct answer wanted,
				struct answer got)
{
	long until = now_ms() + PATIENCE_MS;

	order.waits = false;
	while (script.returning && got.result >= 0 && got.result != wanted.result &&
	       now_ms() < until) {
		usleep(200);
		got = party_try(end->party, order);
	}
	return got;
}

static void conclude(struct end *end, struct order order, struct answer wanted)
{
	struct answer got = party_answer(end->party);

	if (order.verb == DO_RECV)
		got = receive_rest(end, wanted, got);
	else if (order.verb == DO_POLL || order.verb == DO_EPOLL)
		got = look_again(end, order, wanted, got);
	judge(end, order, wanted, got);
}

struct answer compare(struct end *end, struct order order)
{
	struct answer wanted = on_reference(end, order);

	party_order(end->party, order);
	conclude(end, order, wanted);
	return wanted;
}

void perform(struct end *end, enum verb verb, int flags)
{
	struct order order = { verb, .flags = flags };

	judge(end, order, (struct answer){ 0 }, party_try(end->party, order));
}

void collect(struct end *end)
{
	if (!end->is_blocked || !is_readable(end))
		return;
	end->is_blocked = false;
	conclude(end, end->blocked, on_reference(end, end->blocked));
}
