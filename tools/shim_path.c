/* Finds the shim that belongs to this command, and puts it in LD_PRELOAD. */
#include "shim_path.h"

#include "core/util.h"

#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct search {
	const char *name;
	const char *path;
};

static int match(struct dl_phdr_info *object, size_t size, void *data)
{
	struct search *search = data;

	(void)size;
	if (strncmp(basename(object->dlpi_name), search->name, strlen(search->name)) != 0)
		return 0;
	search->path = object->dlpi_name;
	return 1;
}

static const char *loaded_path(const char *name)
{
	struct search search = { name, NULL };

	dl_iterate_phdr(match, &search);
	return search.path;
}

/* The shim lies beside the library in every layout, and the loader has already found that. */
int shim_find(char path[PATH_MAX])
{
	const char *library = loaded_path("libsidelane.so");
	size_t directory;

	if (!library || !realpath(library, path))
		return -ENOENT;
	directory = (size_t)(basename(path) - path);
	if (directory + sizeof(SHIM_NAME) > PATH_MAX)
		return -ENAMETOOLONG;
	memcpy(path + directory, SHIM_NAME, sizeof(SHIM_NAME));
	return access(path, R_OK) ? last_error() : 0;
}

/* Last, so that the others see the program's calls as they would without us. */
static int append(const char *variable, const char *entry)
{
	const char *others = getenv(variable);
	char *list;
	int error;

	if (asprintf(&list, "%s%s%s", others ? others : "", others && *others ? ":" : "", entry) <
	    0)
		return -ENOMEM;
	error = setenv(variable, list, 1) ? last_error() : 0;
	free(list);
	return error;
}

int shim_preload(void)
{
	const char *others = getenv("LD_PRELOAD");
	char path[PATH_MAX];
	int error;

	if (others && strstr(others, SHIM_NAME) && loaded_path(SHIM_NAME))
		return 0;
	error = shim_find(path);
	if (error)
		return error;
	if (!strpbrk(path, " :"))
		return append("LD_PRELOAD", path);
	if (strpbrk(path, ":;"))
		return -EINVAL;
	/* A space parts the entries of LD_PRELOAD, but not those of the search path. */
	basename(path)[-1] = '\0';
	error = append("LD_LIBRARY_PATH", path);
	return error ? error : append("LD_PRELOAD", SHIM_NAME);
}

/* The shim asks for this too, but a program's own default options replace the shim's. */
int shim_allow_before_asan(void)
{
	return append("ASAN_OPTIONS", "verify_asan_link_order=0");
}

const char *shim_error(int error)
{
	if (error == -ENOENT)
		return SHIM_NAME " is not in the directory of libsidelane.so";
	if (error == -EINVAL)
		return "its path has a colon or a semicolon, which the loader cannot take";
	return strerror(-error);
}
