/* Looks up the table of reasons. */
#include "core/reason.h"

#include <errno.h>
#include <stdio.h>

static const struct {
	const char *name;
	int error;
	const char *text;
	const char *advice;
} reasons[] = {
#define X(symbol, name, error, text, advice) [REASON_##symbol] = { name, error, text, advice },
#define RSOCKET(symbol, ...) X(symbol, "", __VA_ARGS__, "")
	REASONS(X, RSOCKET)
#undef X
};

int reason_errno(enum reason reason)
{
	return reasons[reason].error;
}

const char *reason_name(enum reason reason)
{
	return reasons[reason].name;
}

const char *reason_text(enum reason reason)
{
	return reasons[reason].text;
}

const char *reason_advice(enum reason reason)
{
	return reasons[reason].advice;
}

void failure_describe(struct failure failure, char *text, size_t size)
{
	snprintf(text, size, "%s%s", failure.remote ? "refused by the peer: " : "",
		 reasons[failure.reason].text);
}
