/*
 * Reads the list of programs in a rule's title, and tells whether it names our program.
 *
 * Every word must be a program's name, a path, or one of "and", "or", "not" and "except". A rule
 * with any other word is refused. Quoted text stands both for itself and for each name in it.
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
#define DIGITS "0123456789"
#define NAME_SIGNS "._-+@/*?"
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

/* Outside ASCII, all counts as letters but Unicode's blocks of punctuation and symbols. */
static bool has_foreign_sign(const char *word)
{
	for (const char *at = word; *at; at++)
		if (!(*at & 0x80) && (*at < 'a' || *at > 'z') && (*at < 'A' || *at > 'Z') &&
		    !strchr(DIGITS NAME_SIGNS, *at))
			return true;
	return strpbrk(word, "\xc2\xe2\xef") || strstr(word, "\xe3\x80");
}

/* Returns why the word is no program's name, or NULL. */
static const char *objection_to(const char *word)
{
	static const char *const reserved[] = { "port", "subnet",  "all", "any",
						"but",	"without", NULL };

	if (has_foreign_sign(word))
		return "has a sign other than " NAME_SIGNS
		       ": write ? in its place if the name has it";
	if (*word == '-' || !fnmatch("*.service", word, 0) ||
	    word_find(reserved, word, strlen(word)) >= 0 ||
	    (word[strspn(word, "*?")] && !word[strspn(word, DIGITS ".-/*")]))
		return "is no program's name: write a title such as [program nginx, redis-* port 80]";
	return strchr(word, '/') && !strchr("/.*", *word) ? "is not a full path" : NULL;
}

static void add_name(struct name_list *list, const struct own_names *own, const char *name)
{
	add_to_set(list->is_excluding ? &list->excluded : &list->included, own, name);
	list->awaits_name = false;
}

static void add_word(struct name_list *list, struct loader *loader, const struct own_names *own,
		     const char *word)
{
	enum {
		AND,
		OR,
		NOT
	};
	static const char *const grammar[] = {
		[AND] = "and", [OR] = "or", [NOT] = "not", "except", NULL
	};
	int found = word_find(grammar, word, strlen(word));
	struct name_set alone = { 0 };

	if (found >= 0) {
		list->awaits_name |= found >= OR;
		list->is_excluding |= found >= NOT;
		return;
	}
	add_to_set(&alone, own, word);
	/* A word that names this very program is a name, whatever it looks like. */
	if (!alone.has_us && objection_to(word))
		loader_refuse_rule(loader, word, objection_to(word));
	add_name(list, own, word);
}

/* An item is what stands between two separators. Only in quotes can it have a blank. */
static void add_item(struct name_list *list, struct loader *loader, const struct own_names *own,
		     char *item)
{
	bool has_blank = strpbrk(item, BLANKS);
	bool is_one_path = has_blank && *item == '/' && !strstr(item, " /");
	struct name_set whole = { 0 };

	if (has_blank)
		add_to_set(&whole, own, item);
	if (whole.has_us || is_one_path)
		add_name(list, own, item);
	if (is_one_path)
		return;
	for (char *word; (word = strsep(&item, BLANKS));)
		if (*word)
			add_word(list, loader, own, word);
}

void name_list_add(struct name_list *list, struct loader *loader, struct own_names *own, char *text)
{
	if (!own->are_known)
		learn_own_names(own, loader->request);
	list->is_begun = true;
	for (char *item; (item = strsep(&text, SEPARATORS));)
		add_item(list, loader, own, text_trim(item));
}

void name_list_end(const struct name_list *list, struct loader *loader)
{
	if (list->awaits_name)
		loader_refuse_rule(
			loader, list->is_excluding ? "not" : "or",
			"works only before a program's name: all parts of a title must match");
	else if (list->is_begun && !list->included.has_any && !list->excluded.has_any)
		loader_refuse_rule(loader, "program", "has no name after it");
}

bool name_list_has_us(const struct name_list *list)
{
	return !list->excluded.has_us && (!list->included.has_any || list->included.has_us);
}
