ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/include -I$(srcdir)/src $(VERBS_CFLAGS) $(RDMACM_CFLAGS)
BASE_CFLAGS = -std=gnu11 -pthread -Wall -Wextra $(WERROR)
AM_CFLAGS = $(BASE_CFLAGS) $(LTO_CFLAGS) -fno-plt -fvisibility=hidden \
	-Wconversion -Wshadow -Wstrict-prototypes \
	-Wmissing-prototypes -Wold-style-definition -Wformat=2 -Wundef -Wvla -Wwrite-strings
# The service thread runs our code until the process ends, so neither library may be unloaded.
# Sorting puts the small variables on one page, so that a fork copies fewer.
SHARED_LDFLAGS = -no-undefined -Wl,-z,defs -Wl,-z,nodelete -Wc,-fdata-sections \
	-Wl,--sort-section=alignment

lib_LTLIBRARIES =
EXTRA_PROGRAMS =
check_PROGRAMS =
TESTS =
pkgconfig_DATA = sidelane.pc
dist_doc_DATA = README.md CHANGELOG.md CONTRIBUTING.md
EXTRA_DIST = LICENSE docs scripts .clang-format .clang-tidy
CLEANFILES = $(EXTRA_PROGRAMS)

include src/local.am
include preload/local.am
include tools/local.am
include bench/local.am
include man/local.am
include packaging/local.am
include examples/local.am
include tests/local.am
