#!/bin/bash
# Tests sidelane run, the command's help, and its completion.
# shellcheck disable=SC2016,SC2034 # Inner shells expand these, and connect_pair takes names.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"

need_packages_for command

# prints TEXT COMMAND...: and nothing on standard error.
prints() {
	try "${@:2}"
	# shellcheck disable=SC2053 # It is a pattern.
	((status == 0)) && [[ $(<out) == $1 && ! -s err ]]
}

keeps_the_pid_and_gets_a_lane() {
	local wrapped=("$sidelane" run --)

	connect_pair wrapped wrapped && is_on "$client_pid" shm && is_on "$server_pid" shm
}

# starts_on_tcp PATTERN FLAG...: one line names the fault, though the program starts another.
starts_on_tcp() {
	says 7 "$1.*; starting sh on TCP\$" run "${@:2}" sh -c 'env true && exit 7'
}

names_every_fault() {
	printf 'mode = eagre\nlanse = shm\n' >two.conf
	try "$sidelane" run --config two.conf env true
	((status == 0)) && [[ $(cut -d : -f 3 err | xargs) == '1 2' ]]
}

# is_kept_on_tcp FLAG...: the server has them, and its client could have had a lane.
is_kept_on_tcp() {
	local faulty=("$sidelane" run "$@" --) sound=("$sidelane" run --)

	connect_pair faulty sound && is_on "$server_pid" tcp settings
}

# Under a run that has reported a fault, a second run has sound settings and then a bad variable.
a_later_fault_is_reported() {
	try "$sidelane" run --config absent "$sidelane" run --config /dev/null env SIDELANE_IDLE=soon true
	((status == 0)) && [[ $(wc -l <err) == 2 ]] && grep -q SIDELANE_IDLE err
}

starts_without_the_shim() {
	copy_for_others
	cp -r copy partial && rm partial/libsidelane-preload.so || return
	try env LD_LIBRARY_PATH="$work/partial" partial/sidelane run sh -c 'exit 7'
	((status == 7)) && [[ $(<err) == 'sidelane: cannot load the shim: '*'; starting sh on TCP' ]]
}

# ends_with STATUS SCRIPT
ends_with() {
	try "$sidelane" run sh -c "$2" 2>/dev/null
	((status == $1))
}

# warns PATTERN PROGRAM: and still runs it.
warns() {
	says 7 "warning: .*$1" run "$2"
}

# compile NAME FLAG...: a program that ends with 7.
compile() {
	echo "${extra-} int main(void) { return 7; }" | cc -x c - -o "$@"
}

works_from() {
	copy_for_others
	cp -r copy "$1" &&
		prints '*libsidelane-preload*' env LD_LIBRARY_PATH="$work/$1" "$1/sidelane" run cat /proc/self/maps &&
		grep -qF "$work/$1/libsidelane-preload" out
}

has_help() {
	prints 'Usage: sidelane *Examples:*' "$sidelane" "$@" && is_plain out
}

# completes 'WORDS' WORD...: the last word is the one being typed.
completes() {
	local COMP_WORDS=("$sidelane" "${@:2}") COMP_CWORD=$(($# - 1)) COMPREPLY=()

	_sidelane "$sidelane"
	printf '%s\n' "${COMPREPLY[@]}" | sort -u >out
	[[ $(xargs <out) == "$1" ]]
}

check "a program keeps its pid, and gets a lane" keeps_the_pid_and_gets_a_lane
check "its status is its own" ends_with 42 'exit 42'
check "and so is its signal" ends_with 143 'kill $$'
check "its arguments are left alone" prints '--mode|a b||' "$sidelane" run printf '%s|' --mode 'a b' ''
check "LD_PRELOAD is kept" prints "libm.so.6:$shim" env LD_PRELOAD=libm.so.6 "$sidelane" run printenv LD_PRELOAD
check "the shim is added once" prints "$shim" "$sidelane" run "$sidelane" run printenv LD_PRELOAD
check "flags become variables" prints $'eager\n64 KiB\n'"off:$work/log" \
	"$sidelane" run --mode=EAGER --busy-bytes 64k --log off:log printenv SIDELANE_{MODE,BUSY_BYTES,LOG}
check "so does --memory" prints '8 MiB' "$sidelane" run --memory 8m printenv SIDELANE_MEMORY
echo 'idle = 1h' >c.conf
check "a config file is found from any directory" prints '*idle *1h*' \
	"$sidelane" run --config c.conf env -C / "$sidelane" config
check "a flag mends a bad variable" prints '' env SIDELANE_MODE=bad "$sidelane" run --mode auto true
check "a bad flag's value stops it" says 2 '--mode .*did you mean "eager"' run --mode eagre touch ran
check "even beside a bad file" says 2 '--idle is "soon"' run --config absent --idle soon touch ran
check "so does a path that is too long" says 2 --key-file run --key-file "$(printf 'k%.0s' {1..5000})" touch ran
check "and the program has not run" test ! -e ran
for text in 'mode = eagre' 'lanse = shm' '[port 0]' '[program sh' 'm\0' 'key_file = absent'; do
	printf '%b\n' "$text" >bad.conf
	check "with $text in the file, the program starts on TCP" starts_on_tcp bad.conf: --config bad.conf
done
check "so it does if the file is missing" starts_on_tcp 'absent: .*No such file' --config absent
SIDELANE_CONFIG=. check "or is a directory" starts_on_tcp 'not a regular file'
check "or the key file is missing" starts_on_tcp '--key-file .*No such file' --key-file absent
check "or the key is short" starts_on_tcp '--key-file .*fewer than 16 bytes' --key-file c.conf
SIDELANE_IDLE=soon check "or a variable is wrong" starts_on_tcp 'SIDELANE_IDLE is "soon"'
SIDELANE_MDOE=eager check "or mistyped" starts_on_tcp 'did you mean "SIDELANE_MODE"'
check "or the shim is missing" starts_without_the_shim
check "each fault is named once" names_every_fault
check "a later fault is named too" a_later_fault_is_reported
check "stat blames the settings for a bad file" is_kept_on_tcp --config bad.conf
check "and for a bad key" is_kept_on_tcp --key-file absent
echo '[program $SERVER]' >doubtful.conf
check "a rule that cannot match is refused once" says 0 'doubtful.conf:1: the rule .* is ignored' run --config doubtful.conf env true
check "a mistyped flag" says 2 "did you mean '--lanes'" run --lanse shm true
check "a flag without its value" says 2 'needs a value' run --mode
check "a log that cannot be written gets a warning" says 0 'warning.*log' run --log error:absent/log true
check "no program" says 2 'no program' run --
check "a program that is not there" says 127 'No such file' run $'absent\e[31m'
check "one that cannot be run" says 126 'Permission denied' run ./c.conf

compile plain && compile static -static && compile static-pie -static-pie && compile setuid && chmod u+s setuid
extra='__attribute__((section(".go.buildinfo"), used)) static char mark[] = "Go";' compile go
printf '#!%s\n' "$work/static" >script && chmod +x script
check "a static program gets a warning" warns statically ./static
check "so does a static PIE" warns statically ./static-pie
PATH=$work:$PATH check "and a script whose interpreter is one" warns statically script
check "a Go program gets a warning" warns 'Go program' ./go
check "a setuid program gets a warning" warns setuid ./setuid
RDMAV_FORK_SAFE=1 check "a forking server in direct mode is pointed to the default mode" \
	says 0 'warning: RDMAV_FORK_SAFE .*default mode' run --mode direct true
check "it works from another prefix" works_from elsewhere
check "even one with a space" works_from 'some where'

check "the command has help" has_help --help
for command in run stat doctor config bench; do
	check "$command has help with examples" has_help $command --help
done
check "a mistyped command" says 2 "did you mean 'stat'" stats
# shellcheck source=packaging/completion/sidelane
. "$top/packaging/completion/sidelane"
check "commands are completed" completes doctor d
check "flags are completed" completes '--program --prometheus' stat --pro
check "those of settings too" completes '--lanes --log' run --mode auto --l
check "values are completed" completes eager run --mode e
check "the program is completed" completes sha512sum run --mode auto -- sha512s
finish
