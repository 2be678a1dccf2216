/* Reads the list of programs in a rule's title, and tells whether it names our program. */
#ifndef SIDELANE_SETTINGS_NAMES_H
#define SIDELANE_SETTINGS_NAMES_H

#include "settings/internal.h"

/* The names of the program whose settings are being loaded. It must start zeroed. */
struct own_names {
	const char *each[PROGRAM_NAMES];
	bool are_known;
	char file[PATH_MAX];
};

/* One side of a list: the programs that it takes in, or those that it leaves out. */
struct name_set {
	bool has_any;
	bool has_us;
};

/* It must start zeroed. */
struct name_list {
	struct name_set included;
	struct name_set excluded;
	bool is_begun;
	bool is_excluding; /* "not" or "except" has been read */
	bool awaits_name;  /* the last word was one of those, or "or" */
};

/* Changes text, which may hold several names. It refuses the rule if a word is no name. */
void name_list_add(struct name_list *list, struct loader *loader, struct own_names *own,
		   char *text);
/* Call it where the names end: at a subnet, at a port, and at the end of the title. */
void name_list_end(const struct name_list *list, struct loader *loader);
/* True also if the title has no list. */
bool name_list_has_us(const struct name_list *list);

#endif
