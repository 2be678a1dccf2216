#!/bin/bash
# Tests the config file, its rules, and sidelane config.
# shellcheck disable=SC2034 # connect_pair takes its arrays by name.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"

need_packages_for command
readonly sample=$top/tests/configs/format-1.conf

# values FILE FLAG...: prints the values on one line.
values() {
	try "$sidelane" config --json --config "$@"
	((status == 0)) && jq -r '[.settings[] | select(.name | IN("bypass_ipsec", "traffic_class", "directory") | not).value] | join("|")' out
}

# means EXPECTED FLAG...
means() {
	[[ $(values "$sample" "${@:2}") == "$1|auto|auto|on|error:/var/log/side#lane.log|" ]]
}

readonly question=(--program postgres --peer 192.0.2.200 --port 5432)

# reads_alike COMMAND...: it makes another form of the sample.
reads_alike() {
	"$@" <"$sample" >variant.conf && ! cmp -s variant.conf "$sample" &&
		[[ $(values variant.conf "${question[@]}") == 'eager|none|never|64 KiB|auto|auto|on|error:/var/log/side#lane.log|' ]]
}

with_bom() { printf '\xef\xbb\xbf' && cat; }
without_last_newline() { head -c -1; }
padded_to() { cat && head -c $(($1 - $(stat -c %s "$sample"))) /dev/zero | tr '\0' '#'; }

# refuses PATTERN TEXT
refuses() {
	printf '%b' "$2" >bad.conf
	says 1 "bad.conf$1" config --config bad.conf
}

reads_a_surrogate_pair() {
	printf 'log = info:/var/log/\xf0\xa0\xae\xb7\n' | iconv -f UTF-8 -t UTF-16 >variant.conf
	[[ $(values variant.conf) == *$'|info:/var/log/\xf0\xa0\xae\xb7|'* ]]
}

# reads_damaged_utf16 BEFORE AFTER: those bytes are in a comment before the sample, and at its end.
reads_damaged_utf16() {
	{
		printf '\xff\xfe#\0%b\n\0' "$1"
		{ printf '#%40000s\n' '' && cat "$sample" && printf '#'; } | iconv -t UTF-16LE
		printf '%b' "$2"
	} >variant.conf
	[[ $(values variant.conf "${question[@]}") == "$(values "$sample" "${question[@]}")" ]]
}

# loads_a_converter ENCODING: the shim has loaded one of iconv's modules to read such a file.
loads_a_converter() {
	iconv -t "$1" <<<'idle = 5m' >encoded.conf
	try env SIDELANE_CONFIG=encoded.conf LD_PRELOAD="$shim" cat /proc/self/maps
	[[ ! -s err ]] && grep -q /gconv/ out
}

utf8_needs_no_converter() {
	! loads_a_converter UTF-8 && [[ ! -s err ]]
}

# obeys TITLE FLAG...: prints yes if that rule holds for the flags, and otherwise no.
obeys() {
	printf '[%s]\nidle = never\n' "$1" >title.conf
	case $(values title.conf "${@:2}") in
	*'|never|'*) echo yes ;;
	*'|30s|'*) echo no ;;
	esac
}

# selects TITLE FLAG 'VALUE...' 'VALUE...': with no warning, it holds for the first and not the second.
selects() {
	local value

	for value in $3; do
		[[ $(obeys "$1" "$2" "$value") == yes && ! -s err ]] || return
	done
	for value in $4; do
		[[ $(obeys "$1" "$2" "$value") == no ]] || return
	done
}

# ignores TITLE FLAG...: that rule alone is refused, by name.
ignores() {
	printf '[%s]\nidle = never\n[global]\nbusy_bytes = 4k\n' "$1" >title.conf
	try "$sidelane" config --json --config title.conf "${@:2}"
	((status == 1)) && [[ $(wc -l <err) == 1 && $(<err) == 'sidelane: title.conf:1: the rule ['*'] is ignored: '* ]] &&
		jq -e '.rules == [] and .settings[2].value == "30s" and .settings[3].value == "4 KiB"' out >/dev/null
}

# tells_once_of_a_rule WRAPPER...
tells_once_of_a_rule() {
	echo '[program ^true]' >title.conf
	try env SIDELANE_CONFIG=title.conf "$@" true
	((status == 0)) && [[ $(wc -l <err) == 1 && $(<err) == *'[program ^true] is ignored'* ]]
}

bypasses_ipsec_by_rule_alone() {
	local query='.settings[] | select(.name == "bypass_ipsec").value'

	printf '[subnet 192.0.2.0/24]\nbypass_ipsec = on\n' >ipsec.conf
	[[ $("$sidelane" config --json --config ipsec.conf --peer 192.0.2.7 | jq -r "$query") == on &&
		$("$sidelane" config --json --config ipsec.conf --peer 198.51.100.7 | jq -r "$query") == off ]]
}

# class_is EXPECTED TEXT
class_is() {
	printf '[port 5432]\ntraffic_class = %s\n' "$2" >class.conf
	[[ $("$sidelane" config --json --config class.conf --port 5432 |
		jq -r '.settings[] | select(.name == "traffic_class").value') == "$1" ]]
}

# memory_is EXPECTED TEXT FLAG...
memory_is() {
	printf '%b' "$2" >memory.conf
	[[ $(values memory.conf "${@:3}" | cut -d '|' -f 5) == "$1" ]]
}

spin_is() {
	printf '%b' "$2" >spin.conf
	[[ $(values spin.conf "${@:3}" | cut -d '|' -f 6) == "$1" ]]
}

reports_every_fault() {
	printf 'mode = eagre\n\nlanse = shm\n' >bad.conf
	try "$sidelane" config --config bad.conf
	((status == 1)) && [[ $(cut -d : -f 3 err | xargs) == '1 3' && ! -s out ]]
}

# comes_from SOURCE ORIGIN COMMAND...: of idle.
comes_from() {
	try "${@:3}" --json
	jq -e ".settings[2] | .source == \"$1\" and (.origin // \"\") == \"$2\"" out >/dev/null
}

prints_a_table() {
	try "$sidelane" config --config "$sample"
	grep -qE "^idle +5m +file $sample:2$" out && grep -qE '^key_file .* default$' out &&
		grep -qF '[port 6379-6390, 11211] busy_bytes = 4 KiB' out
}

# directory_is EXPECTED TEXT: of a file.
directory_is() {
	printf '%b\n' "$2" >directory.conf
	try "$sidelane" config --json --config directory.conf
	[[ $(jq -r '.settings[] | select(.name == "directory").value' out) == "$1" ]]
}

paths_start_at_the_file() {
	mkdir -p below && echo 'log = info: x.log' >below/c.conf && [[ $(values below/c.conf) == *"|info:$work/below/x.log|" ]]
}

# ruled TEXT CARRIER [REASON]: both ends have that file, in which PORT is the server's.
ruled() {
	local wrapped=(env SIDELANE_CONFIG="$work/ruled.conf" LD_PRELOAD="$shim" "${environment[@]}")

	printf '%b' "${1//PORT/$((port + 1))-$((port + 100))}" >ruled.conf
	connect_pair wrapped wrapped && is_on "$client_pid" "$2" "${3-}" && is_on "$server_pid" "$2" "${3-}"
}

a_rule_beats_a_variable() {
	local environment=(SIDELANE_LANES=shm)

	ruled '[subnet 127.0.0.0/8]\nlanes = none' tcp rule
}

a_bare_preload_warns_once() {
	printf 'mode = eagre\nlanse = shm\n' >bad.conf
	try env SIDELANE_CONFIG=bad.conf LD_PRELOAD="$shim" true
	((status == 0)) && [[ $(<err) == 'sidelane: bad.conf:1: '*'"eager"?); staying on TCP' ]]
}

# with_etc_file TEXT COMMAND...: in a mount namespace, since the real /etc is not ours to change.
with_etc_file() {
	mkdir -p etc && printf '%b' "$1" >etc/sidelane.conf
	# shellcheck disable=SC2016 # The inner shell expands it.
	try unshare -m sh -c 'mount -t overlay -o lowerdir=etc:/etc etc /etc && exec "$@"' sh env -u SIDELANE_CONFIG "${@:2}"
}

reads_the_usual_file() {
	with_etc_file 'idle = 7s' "$sidelane" config && grep -q '^idle .*7s .*/etc/sidelane.conf:1' out
}

# The loader ignores LD_PRELOAD there, so the program is linked to the shim.
setuid_ignores_variables() {
	copy_for_others
	echo 'int main(void) { return 0; }' |
		cc -x c - -o setuid -Wl,--no-as-needed -Lcopy -l:libsidelane-preload.so -Wl,-rpath,"$work/copy" &&
		chown nobody setuid && chmod u+s setuid || return
	with_etc_file '' env SIDELANE_MODE=bad SIDELANE_CONFIG=absent SIDELANE_MDOE=x ./setuid
	((status == 0)) && [[ ! -s err ]] || return
	with_etc_file 'mode = bad' ./setuid && grep -q '/etc/sidelane.conf:1' err
}

check "the sample's general settings" means 'auto|shm,rdma|5m|64 KiB'
check "a rule by program" means 'auto|shm,rdma|never|64 KiB' --program /usr/bin/postgres
check "a quoted program" means 'auto|shm,rdma|never|64 KiB' --program 'my program'
for peer in 192.0.2.7 ::ffff:192.0.2.7 2001:db8:1::1; do
	check "a rule by subnet holds for $peer" means 'eager|shm,rdma|5m|64 KiB' --peer $peer
done
check "it does not hold outside" means 'auto|shm,rdma|5m|64 KiB' --peer 192.0.3.7 --port 6391
check "a rule by port" means 'auto|shm,rdma|5m|4 KiB' --port 6390
check "a rule by all three" means 'eager|none|never|64 KiB' "${question[@]}"
check "it needs all three" means 'eager|shm,rdma|never|64 KiB' --program postgres --peer 192.0.2.127 --port 5432

for list in '"postgres, psql"' 'postgres; psql' 'postgres;psql' "'postgres;psql'" '“postgres, psql”' 'postgres|psql' \
	'postgres and psql' '"postgres or psql"' '"postgres psql"' '" postgres " "psql' 'postgres psql # not pgbench' \
	'postgres psql # pgbench' 'p* except pgbench' 'postgres or program psql'; do
	check "[program $list] is a list" selects "program $list" --program 'postgres psql' 'pgbench and or nginx'
done
for list in 'not postgres, psql' '"not postgres psql"' '* except "postgres; psql"'; do
	check "[program $list] leaves them out" selects "program $list" --program nginx 'postgres psql'
done
check "a quoted name with a blank is one name too" test "$(obeys 'program "x, my app"' --program 'my app')" = yes
check "a path may have a blank" test "$(obeys 'program "/my app/x"' --program '/my app/x')" = yes
check "and is then no list" selects 'program "/my app/x"' --program '' '/my/x app/x'
check "unless each word is a path" selects 'program "/a/x /b/y"' --program '/a/x /b/y' /a/y
check "a name may have any letters" selects 'program sérveur サーバ' --program 'sérveur サーバ' serveur
check "a program that has a stranger name is found by it" test "$(obeys 'program a:b' --program a:b)" = yes
check "a name may have a plus" selects 'program g++' --program g++ g
check "a name may be cut as ps cuts it" selects 'program systemd-resolve' --program systemd-resolved systemd-resolv
check "a shorter one is whole" selects 'program systemd-resolv' --program systemd-resolv systemd-resolved
check "so is a longer one" selects 'program systemd-resolved' --program systemd-resolved systemd-resolver
for directory in /opt/app /opt/app/ '/opt/a?p/'; do
	check "$directory holds what is below it" selects "program $directory" --program /opt/app/bin/x /opt/apple/x
done
mkdir real && ln -s real linked && cp holder real/one && ln real/one real/two
check "a path may lead through a link" selects "program $work/linked/one" --program "$work/real/one" "$work/real/two"
check "a subnet may have a netmask" selects 'subnet 192.0.2.0 255.255.255.128' --peer 192.0.2.127 192.0.2.128
check "/32 says that one address is meant" selects 'subnet 192.0.2.0/32' --peer 192.0.2.0 192.0.2.1
# shellcheck disable=SC2016,SC2088 # No shell is to expand these.
for list in '$PROGRAM' '^postgres$' '~/postgres' bin/postgres postgres/psql postgres:5432 name=postgres '""' \
	postgres.service '"postgres, 5432"' 'postgres;port=5432' '"postgres port 5432"' '"postgres -D data"' \
	'pg{bench,postgres}' '#postgres' '192.0.2.*' 'postgres;port' 'postgres / psql' '{postgres,psql}' \
	'„postgres“ «psql»' 'postgres，psql' 'postgres、psql' redis–server '!psql' all 'any but psql' 'postgres -D' \
	'postgres or port 1' 'postgres not port 1' 'postgres port 2, program psql port 1' ';' 'and'; do
	check "[program $list] is refused, and the rest loads" ignores "program $list" --program postgres --port 1
done
for subnet in 192.0.2.0 0.0.0.0 2001:db8:: '192.0.2.0 port 1'; do
	check "[subnet $subnet] is refused, and the rest loads" ignores "subnet $subnet" --peer 192.0.2.0 --port 1
done
check "the shim tells of a refused rule" tells_once_of_a_rule LD_PRELOAD="$shim"
check "and so does sidelane run" tells_once_of_a_rule "$sidelane" run --

check "CRLF reads the same" reads_alike sed 's/$/\r/'
check "CR reads the same" reads_alike tr '\n' '\r'
check "a byte-order mark reads the same" reads_alike with_bom
check "UTF-16 reads the same" reads_alike iconv -t UTF-16
check "so does big-endian UTF-16" reads_alike sh -c 'printf "\376\377" && iconv -t UTF-16BE'
check "half a surrogate pair is passed over" reads_damaged_utf16 '\0\xd8x\0\0\xdc' '\0\xd8'
check "so is an odd last byte" reads_damaged_utf16 '' '\n'
check "the shim reads UTF-16 with iconv" loads_a_converter UTF-16
check "and loads nothing for UTF-8" utf8_needs_no_converter
check "UTF-16 may hold any character" reads_a_surrogate_pair
check "no last newline reads the same" reads_alike without_last_newline
check "capitals read the same" reads_alike sed '/^log\|^\[program/! s/.*/\U&/'
check "quotes read the same" reads_alike sed -E "s/= (eager|never|none|5m)$/= '\1'/"
check "fine quotes and spaces read the same" reads_alike sed 's/"my program"/“my program”/; s/ = / = /'
check "trailing comments read the same" reads_alike sed 's/.$/& # why/'
check "indents and tabs read the same" reads_alike sed 's/^/ \t/; s/ = /\t=/'
check "IPsec is bypassed only where a rule says so" bypasses_ipsec_by_rule_alone
for class in auto:Auto 106:106 0:0 '104:dscp 26' 252:DSCP63; do
	check "a traffic class of ${class#*:} is ${class%:*}" class_is "${class%:*}" "${class#*:}"
done
for class in 256 'dscp 64' dscp -1 0x68; do
	check "a traffic class of $class is refused" refuses ':1: .*traffic_class' "traffic_class = $class\n"
done
check "colons and dashes read the same" reads_alike sed 's/busy_bytes =/busy-bytes:/; s/\[program /[program:/'
for size in 64k 64K 64kb 65536; do
	check "$size reads as 64 KiB" reads_alike sed "s/64 KiB/$size/"
done
for pair in 'auto:AUTO' '64 KiB:65536' '8 MiB:8m' '8 MiB:8 MB' '1 GiB:1g'; do
	check "memory = ${pair#*:} reads as ${pair%:*}" memory_is "${pair%:*}" "memory = ${pair#*:}"
done
check "a program's rule can set the memory" memory_is '2 MiB' '[program x]\nmemory = 2m' --program x
check "a flag can set it back to auto" memory_is auto 'memory = 2m' --memory auto
for pair in auto:Auto off:OFF off:0 off:0us '50us:50 µs' 2ms:2000us 1s:1000MS; do
	check "spin = ${pair#*:} reads as ${pair%:*}" spin_is "${pair%:*}" "spin = ${pair#*:}"
done
check "a program's rule can set the spin" spin_is 1ms '[program x]\nspin = 1ms' --program x
check "a file of 1 MiB is read" reads_alike padded_to $((1 << 20))

padded_to $(((1 << 20) + 1)) <"$sample" >large.conf
mkfifo fifo
check "a larger one is refused" says 1 'larger than 1 MiB' config --config large.conf
for file in fifo . /dev/zero; do
	check "$file is refused" says 1 'not a regular file' config --config $file
done
check "a named file must exist" says 1 'absent: .*No such file' config --config absent
check "a mistyped value" refuses ':2: mode is "eagre".*did you mean "eager"' '\nmode = eagre'
check "a mistyped item" refuses ':1: .*did you mean "rdma"' 'lanes = shm,rmda'
check "a mistyped name" refuses ':3: "lanse" .*did you mean "lanes"' '#\r\n\r\nlanse = shm'
check "a mistyped section" refuses ':1: .*did you mean "program"' '[progam x]\nidle = never'
check "a mistake for another program" refuses ':2: idle' '[program other]\nidle = soon'
for text in '[port]' '[port 0]' '[port 9-8]' '[port 65536]' '[subnet 192.0.2.0/33]' '[subnet host]' '[port 1' \
	'[port 1 subnet]' '[program x prot 1]' 'lanes = shm;rdma' 'log = info:~/x' \
	'[]' mode 'mode =' 'mode = "auto' 'mode = "auto" x' 'busy_bytes = 0' 'busy_bytes = 2g' \
	'memory = 0' 'memory = 65535' 'memory = 1025m' 'memory = 10%' \
	'spin = 50' 'spin = 2s' 'spin = 1.5ms' 'spin = -1us' 'spin = on' \
	'busy_bytes = 1.5m' 'key_file = absent' 'x\e[31m = 1'; do
	check "$text is refused" refuses :1: "$text"
done
check "a connection's rule cannot set the log" refuses ':2: log holds' '[port 1]\nlog = info'
check "nor the spin" refuses ':2: spin holds' '[port 1]\nspin = off'
check "nor the memory" refuses ':2: memory holds' '[port 1]\nmemory = 1m'
check "nor direct mode" refuses ':2: mode = direct' '[port 1]\nmode = direct'
check "NUL bytes are refused" refuses ': .*NUL' 'm\0o\0'
check "every fault is reported" reports_every_fault
SIDELANE_MDOE=eager check "a mistyped variable" says 1 'did you mean "SIDELANE_MODE"' config
SIDELANE_KEY=x check "and one cut short" says 1 'did you mean "SIDELANE_KEY_FILE"' config
check "a stray variable is no fault" env SIDELANE_UNRELATED=1 SIDELANE_LAB=1 "$sidelane" run true
check "a bare preload warns once" a_bare_preload_warns_once

printf '[program x]\nidle = 2s\n[port 1]\nidle = 3s\n[global]\nidle = 1s\n' >order.conf
in_order=("$sidelane" config --config order.conf)
check "a default is shown as one" comes_from default '' "$sidelane" config
check "the file beats it" comes_from file order.conf:6 "${in_order[@]}"
check "a program's rule beats that" comes_from rule order.conf:2 "${in_order[@]}" --program x
in_order=(env SIDELANE_IDLE=4s "${in_order[@]}" --program x)
check "a variable beats that" comes_from variable SIDELANE_IDLE "${in_order[@]}"
check "a flag beats that" comes_from flag --idle "${in_order[@]}" --idle 5s
check "a connection's rule beats all" comes_from rule order.conf:4 "${in_order[@]}" --idle 5s --port 1
check "the table has values, sources and rules" prints_a_table
check "the directory has a default" directory_is /run/sidelane ''
check "it can be another" directory_is "$work/my lanes" 'directory = "my lanes"\r'
check "or none" directory_is none 'directory = None'
check "a relative path starts at the file" paths_start_at_the_file
as_root "/etc/sidelane.conf is read" reads_the_usual_file
as_root "a setuid program reads that alone" setuid_ignores_variables

# tuned NAME TEXT [VARIABLE=VALUE...] COMMAND...: runs it where rsocket has that one tuning file.
tuned() {
	rm -rf etc && mkdir -p etc/rdma/rsocket && printf '%b' "$2" >"etc/rdma/rsocket/$1"
	# shellcheck disable=SC2016 # The inner shell expands this.
	try unshare -m sh -c 'mount --bind etc /etc && exec env "$@"' sh "${@:3}"
}

# shows_tuning FILTER NAME TEXT [VARIABLE=VALUE...]
shows_tuning() {
	tuned "${@:2}" "$sidelane" config --json && ((status == 0)) && jq -e ".rsocket | $1" out >/dev/null
}

lists_tuning() {
	tuned mem_default 1000000 "$sidelane" config && grep -qE '^mem_default +1048576 +file /etc/rdma/rsocket/mem_default$' out
}

# refuses_tuning PATTERN NAME TEXT [VARIABLE=VALUE...]
refuses_tuning() {
	tuned "${@:2}" "$sidelane" config && ((status == 1)) && grep -qE "^sidelane: $1" err && is_plain err
}

# warns_of_tuning MODE COUNT
warns_of_tuning() {
	tuned rqsize_default many "$sidelane" run --mode "$1" true && ((status == 0)) &&
		[[ $(grep -c 'rsocket/rqsize_default has "many"' err) == "$2" ]]
}

as_root "rsocket's tuning files are listed" lists_tuning
as_root "as people save them" shows_tuning '.[0].value == "99"' sqsize_default '\xef\xbb\xbf# queue\r\n 99 \r\n\r\n'
as_root "a variable beats its file" shows_tuning '. == [{name: "sqsize_default", value: "50", source: "variable",
	origin: "RS_SQ_SIZE"}]' sqsize_default 99 RS_SQ_SIZE=50
as_root "a huge value is lowered" shows_tuning '.[0].value == "8192"' sqsize_default 99999999999999999999999
for text in '1M' '-1' '0x10' '' '1 2' '\e[31m'; do
	as_root "a tuning file with '$text' is named" refuses_tuning '/etc/rdma/rsocket/mem_default has' mem_default "$text"
done
as_root "so is one in UTF-16" refuses_tuning '/etc/rdma/rsocket/iomap_size .*UTF-16' iomap_size '\xff\xfe1\x00'
as_root "and a bad variable" refuses_tuning 'RS_INLINE is "on"' iomap_size 1 RS_INLINE=on
as_root "direct mode runs on after naming a bad tuning file" warns_of_tuning direct 1
as_root "the default mode does not read them" warns_of_tuning auto 0

environment=()
check "the shim obeys a rule by port" ruled '[port PORT]\nlanes = none' tcp rule
check "and by program" ruled '[program hold*]\nlanes = none' tcp rule
check "and by a list of programs" ruled '[program "psql, holder"]\nlanes = none' tcp rule
check "and by subnet, whatever the variable" a_rule_beats_a_variable
check "and not those for others" ruled '[port 1]\nlanes=none\n[program x]\nlanes=none\n[subnet ::/0]\nlanes=none' shm
check "a refused rule leaves the lanes on" ruled '[program holder.service, holder]\nlanes = none' shm
check "a rule can allow a lane" ruled 'lanes = none\n[port PORT]\nlanes = shm' shm
style=once check "one message is short" ruled 'mode = auto' tcp short
style=once check "but not past busy_bytes" ruled 'busy_bytes = 4k' shm
style=once check "nor under an eager rule" ruled '[port PORT]\nmode = eager' shm
style=once check "and a rule's idle time holds" ruled '[port PORT]\nmode = eager\nidle = 4s' tcp idle
check "the manual has the table's settings" "$top/scripts/update-docs" --check
finish
