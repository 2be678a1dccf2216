/*
 * Reads the list of programs in a rule's title, and tells whether it names our program.
 *
 * Nothing here is a fault, since a file may have any word as a name. A list whose meaning is not
 * clear gets a warning, and each of its words then stands for one name, just as it is written.
 */
#include "settings/names.h"

#include "core/util.h"
#include "settings/text.h"
#include "settings/words.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#define SEPARATORS ",;|"
#define OPENERS BLANKS QUOTES "`({<"
#define CLOSERS BLANKS QUOTES "`)}>"
/* The shell's, a regular expression's or an assignment's, and hardly ever a program's. */
#define FOREIGN_SIGNS QUOTES "`(){}<>[$^\\=:#%!&"
/* The kernel keeps this much of a process's name, so ps and sidelane stat show no more. */
#define SHORT_NAME_SIZE 15

static void learn_own_names(struct own_names *own, const struct settings_request *request)
{
	ssize_t size;

	own->are_known = true;
	memcpy(own->each, request->program, sizeof(own->each));
	if (request->program[0])
		return;
	/* Whoever starts a setuid program chooses all its names but that of its file. */
	if (!getauxval(AT_SECURE)) {
		own->each[0] = program_invocation_name;
		own->each[1] = (const char *)getauxval(AT_EXECFN); /* NOLINT(*-no-int-to-ptr) */
	}
	size = readlink("/proc/self/exe", own->file, sizeof(own->file) - 1);
	own->file[MAX(size, 0)] = '\0';
	own->each[2] = own->file;
}

/* As /bin/sh and /usr/bin/sh may be. Two links to one file are two programs, as in BusyBox. */
static bool is_same_entry(const char *one, const char *other)
{
	struct stat first;
	struct stat second;

	return *one == '/' && strchr(other, '/') && !strcmp(basename(one), basename(other)) &&
	       !lstat(one, &first) && !lstat(other, &second) && first.st_dev == second.st_dev &&
	       first.st_ino == second.st_ino;
}

static bool is_below(const char *pattern, const char *path)
{
	char directory[PATH_MAX];
	size_t size = strlen(pattern);

	if (pattern[size - 1] == '/')
		size--;
	else if (strpbrk(pattern, "*?"))
		return false;
	snprintf(directory, sizeof(directory), "%.*s", (int)size, pattern);
	return size && *pattern == '/' && !fnmatch(directory, path, FNM_LEADING_DIR);
}

static bool matches(const char *pattern, const char *path)
{
	if (strchr(pattern, '/'))
		return !fnmatch(pattern, path, 0) || is_below(pattern, path) ||
		       is_same_entry(pattern, path);
	return !fnmatch(pattern, basename(path), 0) ||
	       (strlen(pattern) == SHORT_NAME_SIZE &&
		!strncmp(pattern, basename(path), SHORT_NAME_SIZE));
}

static void add_to_set(struct name_set *set, const struct own_names *own, const char *pattern)
{
	set->has_any = true;
	for (size_t i = 0; i < PROGRAM_NAMES && !set->has_us; i++)
		set->has_us = own->each[i] && matches(pattern, own->each[i]);
}

/* Returns why no program is likely to have this name, or NULL. */
static const char *doubt_about(const char *name)
{
	static const char *const keywords[] = { "port", "subnet", NULL };
	const char *suffix = strrchr(name, '.');

	if (strpbrk(name, FOREIGN_SIGNS) || *name == '~')
		return "is no program's name: of the special signs, only * and ? work here";
	if (*name == '-' || strstr(name, " -"))
		return "has an option, but a rule sees only a program's name";
	if (strchr(name, '/') && (!strchr("/*", *name) || !name[strspn(name, "/")]))
		return "is not a full path: write the path from /, or the name alone";
	if (suffix && !strcmp(suffix, ".service"))
		return "is a systemd unit: write the name of the program that it runs";
	if (word_find(keywords, name, strlen(name)) >= 0 || strstr(name, " port ") ||
	    strstr(name, " subnet ") ||
	    (strpbrk(name, "0123456789") && !name[strspn(name, "0123456789.-*")]))
		return "is read as a name: write a port or subnet as in [program NAME port 80]";
	return NULL;
}

static void doubt(struct name_list *list, struct loader *loader, const char *name, const char *why)
{
	if (!list->is_unclear)
		loader_warn(loader, "\"" SHOWN "\" %s", name, why);
	list->is_unclear = true;
}

/* Returns false if the word is a name, and not one of those that join names. */
static bool take_grammar(struct name_list *list, const char *word)
{
	static const char *const joining[] = { "", "and", "&", "&&", "+", "/", NULL };
	static const char *const either[] = { "or", NULL };
	static const char *const excluding[] = { "not", "!", "except", "but", "without", NULL };
	static const char *const all[] = { "all", "any", NULL };
	size_t size = strlen(word);

	if (word_find(excluding, word, size) >= 0)
		list->is_excluding = list->awaits_name = true;
	else if (word_find(either, word, size) >= 0)
		list->awaits_name = true;
	else if (word_find(all, word, size) >= 0)
		list->says_all = true;
	else
		return word_find(joining, word, size) >= 0;
	return true;
}

static void add_name(struct name_list *list, struct loader *loader, const struct own_names *own,
		     const char *name)
{
	bool is_negated = *name == '!';
	const char *why = doubt_about(name + is_negated);

	list->awaits_name = false;
	if (why)
		doubt(list, loader, name, why);
	add_to_set(is_negated || list->is_excluding ? &list->excluded : &list->included, own,
		   name + is_negated);
}

/* Between quotes a blank is part of a name, unless it is next to one of these words. */
static void separate_at_conjunctions(char *word)
{
	static const char *const conjunctions[] = { " and ", " or ", " not ", " except " };

	for (size_t i = 0; i < ARRAY_SIZE(conjunctions); i++)
		for (char *at = word; (at = strstr(at, conjunctions[i]));)
			at[0] = at[strlen(conjunctions[i]) - 1] = ',';
}

void name_list_add(struct name_list *list, struct loader *loader, struct own_names *own, char *word)
{
	struct name_set whole = { 0 };

	if (!own->are_known)
		learn_own_names(own, loader->request);
	add_to_set(&whole, own, word);
	list->words = (struct name_set){ true, list->words.has_us || whole.has_us };
	/* A program's name may really have a comma or a bracket in it. */
	if (whole.has_us && !list->is_excluding && strpbrk(word, SEPARATORS OPENERS CLOSERS))
		list->included = whole;
	text_make_names_plain(word);
	separate_at_conjunctions(word);
	for (char *name; (name = strsep(&word, SEPARATORS));) {
		name = text_strip(name, OPENERS, CLOSERS);
		if (!take_grammar(list, name))
			add_name(list, loader, own, name);
	}
}

void name_list_end(struct name_list *list, struct loader *loader)
{
	bool is_empty = !list->included.has_any && !list->excluded.has_any && !list->says_all;

	if (list->words.has_any && is_empty)
		doubt(list, loader, "program", "has no name after it");
	else if (list->awaits_name)
		doubt(list, loader, list->is_excluding ? "not" : "or",
		      "works only before a program's name: all parts of a title must match");
}

bool name_list_has_us(const struct name_list *list)
{
	if (list->is_unclear)
		return list->words.has_us;
	return !list->excluded.has_us && (!list->included.has_any || list->included.has_us);
}
