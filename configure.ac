AC_PREREQ([2.69])
AC_INIT([Sidelane], [0.2.0], [], [sidelane])
AC_CONFIG_SRCDIR([src/api.c])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects no-define -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AM_PROG_AR
LT_INIT([disable-static])

dnl SIDELANE_NEED(VARIABLE, MODULE, DEBIAN-PACKAGE, RPM-PACKAGE, [MORE-ADVICE])
AC_DEFUN([SIDELANE_NEED], [PKG_CHECK_MODULES([$1], [$2], [],
	[AC_MSG_ERROR([$2 is missing: install $3 (Debian, Ubuntu) or $4 (Fedora, RHEL)$5])])])

m4_ifndef([PKG_PROG_PKG_CONFIG], [m4_fatal([pkg-config is missing: install pkg-config])])
PKG_PROG_PKG_CONFIG
AS_IF([test -z "$PKG_CONFIG"], [AC_MSG_ERROR([pkg-config is missing: install pkg-config])])
PKG_INSTALLDIR

dnl ibv_is_fork_initialized came with libibverbs 1.13, in rdma-core 35.
SIDELANE_NEED([VERBS], [libibverbs >= 1.13], [libibverbs-dev], [rdma-core-devel])
SIDELANE_NEED([RDMACM], [librdmacm >= 1.3], [librdmacm-dev], [rdma-core-devel])
dnl For the command alone: neither library links it.
SIDELANE_NEED([JANSSON], [jansson >= 2.11], [libjansson-dev], [jansson-devel])

AC_ARG_ENABLE([tests], [AS_HELP_STRING([--disable-tests], [build without Check and the tests])])
AS_IF([test "$enable_tests" != no],
	[SIDELANE_NEED([CHECK], [check >= 0.13], [check], [check-devel], [, or pass --disable-tests])])
AM_CONDITIONAL([WITH_TESTS], [test "$enable_tests" != no])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [make compiler warnings errors])])
AS_IF([test "$enable_werror" = yes], [WERROR=-Werror])
AC_SUBST([WERROR])

dnl A send crosses every layer, and only this lets the compiler inline across their files.
AC_ARG_ENABLE([lto], [AS_HELP_STRING([--disable-lto], [build without link-time optimisation])])
AS_IF([test "$enable_lto" != no], [
	AC_MSG_CHECKING([whether $CC links with -flto=auto -flto-partition=one -ffat-lto-objects])
	saved_CFLAGS=$CFLAGS
	CFLAGS="$CFLAGS -Werror -flto=auto -flto-partition=one -ffat-lto-objects"
	AC_LINK_IFELSE([AC_LANG_PROGRAM()],
		[LTO_CFLAGS="-flto=auto -flto-partition=one -ffat-lto-objects"; AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no])])
	CFLAGS=$saved_CFLAGS])
AC_SUBST([LTO_CFLAGS])

AC_CONFIG_FILES([Makefile sidelane.pc])
AC_OUTPUT
