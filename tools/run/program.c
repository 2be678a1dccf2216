/* Looks at a program's file: its mode, its first line and its ELF headers. */
#include "run/program.h"

#include "core/util.h"

#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

/* The kernel's limits. */
#define SCRIPT_DEPTH_MAX 4
#define FIRST_LINE_MAX 256

#define SECTION_NAMES_MAX 8192
#define SYMBOL_NAMES_MAX (64 << 20)

/* The linker puts this at the start of our own image. */
extern const ElfW(Ehdr) own_header __asm__("__ehdr_start");

static bool is_runnable(const char *path)
{
	struct stat status;

	return !stat(path, &status) && S_ISREG(status.st_mode) && !access(path, X_OK);
}

/* The file that execvp would run. */
static bool find_file(char path[PATH_MAX], const char *name)
{
	const char *given = getenv("PATH");
	const char *list = given ? given : "/bin:/usr/bin";

	if (strchr(name, '/'))
		return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX && is_runnable(path);
	do {
		int size = (int)strcspn(list, ":");

		if (snprintf(path, PATH_MAX, "%.*s%s%s", size, list, size ? "/" : "", name) <
			    PATH_MAX &&
		    is_runnable(path))
			return true;
		list += size;
	} while (*list++);
	return false;
}

static bool read_at(int fd, void *to, size_t size, uint64_t offset)
{
	return offset <= INT64_MAX && pread(fd, to, size, (off_t)offset) == (ssize_t)size;
}

static int open_program(const char *path)
{
	return is_runnable(path) ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
}

static void follow_scripts(char path[PATH_MAX])
{
	for (int depth = 0; depth < SCRIPT_DEPTH_MAX; depth++) {
		char line[FIRST_LINE_MAX + 1] = "";
		int fd = open_program(path);
		bool is_script =
			fd >= 0 && read(fd, line, FIRST_LINE_MAX) > 2 && !memcmp(line, "#!", 2);
		const char *name = line + 2 + strspn(line + 2, " \t");

		if (fd >= 0)
			close(fd);
		if (!is_script)
			return;
		snprintf(path, PATH_MAX, "%.*s", (int)strcspn(name, " \t\n"), name);
	}
}

void program_names(const char *name, const char *names[PROGRAM_NAMES])
{
	static char path[PATH_MAX];
	static char resolved[PATH_MAX];
	char binary[PATH_MAX];

	names[0] = name;
	if (!find_file(path, name))
		return;
	memcpy(binary, path, sizeof(binary));
	follow_scripts(binary);
	names[1] = path;
	names[2] = realpath(binary, resolved);
}

static bool is_go(int fd, const ElfW(Ehdr) * header)
{
	static const char *const marks[] = { ".go.buildinfo", ".note.go.buildid", ".gopclntab" };
	char names[SECTION_NAMES_MAX];
	ElfW(Shdr) section;

	if (!header->e_shoff || !read_at(fd, &section, sizeof(section),
					 header->e_shoff + header->e_shstrndx * sizeof(section)))
		return false;
	section.sh_size = MIN(section.sh_size, sizeof(names));
	if (!read_at(fd, names, section.sh_size, section.sh_offset))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
		if (memmem(names, section.sh_size, marks[i], strlen(marks[i])))
			return true;
	return false;
}

/* Looks among the names of the libraries and symbols that it needs. */
static bool names_asan(int fd, const ElfW(Ehdr) * header)
{
	static const char name[] = "libasan.so";
	ElfW(Shdr) section;
	bool found = false;

	for (size_t i = 0; !found && i < header->e_shnum; i++) {
		char *names;

		if (!read_at(fd, &section, sizeof(section), header->e_shoff + i * sizeof(section)))
			return false;
		if (section.sh_type != SHT_STRTAB || !(section.sh_flags & SHF_ALLOC) ||
		    section.sh_size > SYMBOL_NAMES_MAX)
			continue;
		names = malloc(section.sh_size);
		found = names && read_at(fd, names, section.sh_size, section.sh_offset) &&
			memmem(names, section.sh_size, name, strlen(name));
		free(names);
	}
	return found;
}

bool program_needs_libasan(const char *path)
{
	int fd = open_program(path);
	ElfW(Ehdr) header;
	bool needs = read_at(fd, &header, sizeof(header), 0) &&
		     !memcmp(header.e_ident, ELFMAG, SELFMAG) && names_asan(fd, &header);

	if (fd >= 0)
		close(fd);
	return needs;
}

static bool is_static(int fd, const ElfW(Ehdr) * header)
{
	ElfW(Phdr) segment;

	for (size_t i = 0; i < header->e_phnum; i++)
		if (!read_at(fd, &segment, sizeof(segment),
			     header->e_phoff + i * sizeof(segment)) ||
		    segment.p_type == PT_INTERP)
			return false;
	return header->e_phnum;
}

static const char *obstacle_in_file(int fd)
{
	ElfW(Ehdr) header;

	if (!read_at(fd, &header, sizeof(header), 0) ||
	    memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
		return NULL;
	if (header.e_ident[EI_CLASS] != own_header.e_ident[EI_CLASS] ||
	    header.e_machine != own_header.e_machine)
		return "is built for another kind of machine than the shim";
	if (is_go(fd, &header))
		return "is a Go program, which makes its system calls without libc";
	return is_static(fd, &header) ? "is statically linked, so it loads no shim" : NULL;
}

const char *program_obstacle(const char *path)
{
	const char *obstacle;
	struct stat status;
	int fd;

	if (stat(path, &status))
		return NULL;
	if ((status.st_mode & S_ISUID) ||
	    (status.st_mode & (S_ISGID | S_IXGRP)) == (S_ISGID | S_IXGRP))
		return "is setuid or setgid, and the loader ignores LD_PRELOAD when that takes effect";
	if (getuid() && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities, so the loader ignores LD_PRELOAD";
	fd = open_program(path);
	if (fd < 0)
		return NULL;
	obstacle = obstacle_in_file(fd);
	close(fd);
	return obstacle;
}
