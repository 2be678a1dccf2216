#!/bin/bash
# Boots systemd in the lab, and gives Debian's own units lanes with the commands of docs/systemd.md.
#
#   tests/systemd.sh [LAB_OPTION...]    on the host
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=tests/support/markdown.sh
. "$top/tests/support/markdown.sh"
# shellcheck source=scripts/lib/unpack.sh
. "$top/scripts/lib/unpack.sh"

readonly prepared=$build/systemd postgres=postgresql@15-main
readonly packages=(systemd libsystemd-shared redis-server redis-tools memcached nginx nginx-common haproxy
	postgresql-15 postgresql-client-15 postgresql-common postgresql-client-common)
readonly units=(redis-server memcached nginx haproxy "$postgres")
declare -rA ports=([redis-server]=6379 [memcached]=11211 [nginx]=80 [haproxy]=8080 [$postgres]=5432)

unpack_system() {
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	rm -rf "$prepared"
	mkdir -p "$prepared" && unpack_packages "$work" "${packages[@]}" && make_cluster "$work" &&
		tar -C "$work/initdb/cluster" -cf "$prepared/cluster.tar" . || return
	# On an installed system /bin and /lib are links into /usr.
	cp -a "$work"/root/{bin,lib} "$work/root/usr" && mv "$work/root" "$prepared/root"
}

run_in_lab() {
	need_packages_for systemd
	need_packages "${postgres_needs[@]}"
	[[ -d $prepared/root ]] || unpack_system || die "could not download and unpack systemd and the servers"
	rm -rf "$prepared/stage"
	quietly make -C "$build" install DESTDIR="$prepared/stage" || die "make install failed"
	"$top/scripts/lab" --init "$(printf '%q ' "$top/tests/systemd/boot.sh" "$prepared/root")" "$@" "$top/tests/systemd.sh"
}

# Does what the packages' own scripts would, and has the servers listen on the RDMA device's address too.
set_up_servers() {
	printf 'u %s -\n' redis memcache haproxy postgres client | systemd-sysusers - &&
		systemd-tmpfiles --create --prefix /run {memcached,haproxy,postgresql-common}.conf &&
		install -d -o redis -g redis /var/{lib,log}/redis &&
		mkdir -p /var/lib/haproxy/dev /var/lib/postgresql/15/main /var/log/{nginx,postgresql} /var/www/html &&
		ln -s ../sites-available/default /etc/nginx/sites-enabled &&
		head -c 24k /dev/urandom | base64 -w 0 >/var/www/html/value || return
	printf '%s\n' "bind 127.0.0.1 $LAB_ADDR" 'protected-mode no' >>/etc/redis/redis.conf
	{ cat /usr/share/memcached/memcached.conf.default && echo "-l $LAB_ADDR"; } >/etc/memcached.conf
	printf '%s\n' '' 'listen web' "bind :${ports[haproxy]}" 'server nginx 127.0.0.1:80' >>/etc/haproxy/haproxy.cfg
	tar -C /var/lib/postgresql/15/main -xf "$prepared/cluster.tar" && chown -R postgres: /var/lib/postgresql &&
		pg_createcluster --no-status --port 5432 15 main &&
		echo "listen_addresses = '*'" >>/etc/postgresql/15/main/postgresql.conf &&
		echo 'host all all samehost trust' >>/etc/postgresql/15/main/pg_hba.conf
}

install_sidelane() {
	cp -a "$prepared/stage$(sed -n 's/^prefix = //p' "$build/Makefile")/." /usr/local && ldconfig -X &&
		install -m 644 "$top/tests/systemd/client.py" /run
}

# Leaves the files where the Debian packages put them.
move_sidelane_to_usr() {
	mv /usr/local/lib/libsidelane* /usr/lib/x86_64-linux-gnu && mv /usr/local/bin/sidelane /usr/bin &&
		rm -rf /usr/share/doc/sidelane && mv /usr/local/share/doc/sidelane /usr/share/doc && hash -r
}

explain() {
	echo "$finding"
	tail -n 20 /run/output
	journalctl --no-pager -n 10 -u "$unit"
}

# follow NAME: runs that block of the page, for $unit.
follow() {
	local commands

	commands=$(commands_under "$1" "$top/docs/systemd.md") &&
		unit=$unit bash -ec "sudo() { \"\$@\"; }; $(grep -v '^unit=' <<<"$commands")" &>/run/output
}

main_pid() {
	systemctl show -P MainPID "$unit"
}

# Prints the limits and the confinement that the kernel applies to the unit's server.
confinement() {
	local process

	process=/proc/$(main_pid)
	within 60 is_listening && cat "$process"/{limits,uid_map} && grep -E '^(Cap|NoNewPrivs|Seccomp)' "$process/status" &&
		awk '$5 == "/" || $5 == "/dev" { print $5, $6 }' "$process/mountinfo" | sort
}

is_listening() {
	[[ $(ss -Hltn "sport = :${ports[$unit]}") ]]
}

maxconn() {
	socat - /run/haproxy/admin.sock <<<'show info' | grep '^Maxconn: [1-9]'
}

starts_plain() {
	systemctl start "$unit" &>/run/output && confinement >"/run/$unit.plain"
}

takes_the_drop_in() {
	[[ $unit != "$postgres" ]] || follow postgresql || return
	follow add && follow check
}

is_confined_as_before() {
	confinement >/run/confinement && diff "/run/$unit.plain" /run/confinement >/run/output
}

# may_use_families LIST: as systemctl prints it, in any order. A lone ~ forbids nothing.
may_use_families() {
	systemctl show -P RestrictAddressFamilies "$unit" | tr ' ' '\n' | sort | xargs >/run/output &&
		[[ $(</run/output) == "$1" ]]
}

has_maxconn() {
	maxconn >/run/output && [[ $(</run/output) == "$1" ]]
}

shows_now() {
	sidelane stat --json --port "${ports[$unit]}" >/run/stat &&
		jq -e "any(.connections[]; .local.port == ${ports[$unit]} and $1)" /run/stat >/dev/null
}

# shows FILTER: the jq filter comes to hold for the server's end of a connection.
shows() {
	within 60 shows_now "$1" || found "$(sidelane stat)"
}

# sends_on CARRIER: ten replies or more.
sends_on() {
	shows ".carrier == \"$1\" and .lane_sent > 327680"
}

# with_client ADDRESS COMMAND...: the client is neither root nor the server's user, whom the server would trust.
with_client() {
	local input client status=0

	exec {input}> >(setpriv --reuid client --regid client --clear-groups sidelane run -- \
		/usr/bin/python3 -IS /run/client.py "$unit" "$1" "${ports[$unit]}" /var/www/html/value &>/run/output)
	client=$!
	"${@:2}" || status=1
	exec {input}>&-
	wait "$client" && return "$status"
}

# serves_on CARRIER ADDRESS
serves_on() {
	# systemd calls a simple unit started before its server listens.
	within 60 is_listening && with_client "$2" sends_on "$1"
}

# Only the server is switched, so the command must reach it through the unit's confinement.
goes_off_and_on() {
	local pid

	sends_on shm && pid=$(jq "first(.connections[] | select(.local.port == ${ports[$unit]})).pid" /run/stat) &&
		quietly sidelane off --pid "$pid" && shows '.carrier == "tcp"' &&
		quietly sidelane on --pid "$pid" && shows '.carrier == "shm" and .moves > 1'
}

# Both ends are then in user namespaces of their own.
serves_a_hardened_unit() {
	local input status=0

	cat >/etc/systemd/system/client.service <<-END
		[Service]
		ExecStart=/usr/bin/python3 -IS /run/client.py $unit 127.0.0.1 ${ports[$unit]} /var/www/html/value
		StandardInput=file:/run/client.input
		DynamicUser=yes
		User=dynamic
		PrivateUsers=yes
		RestrictAddressFamilies=AF_INET
		SystemCallFilter=@system-service
	END
	mkfifo /run/client.input && exec {input}<>/run/client.input && unit=client follow add || return
	sends_on shm || status=1
	exec {input}>&-
	within 60 has_ended client && [[ $(systemctl show -P Result client) == success ]] && return "$status"
}

# has_ended UNIT
has_ended() {
	[[ $(systemctl show -P ActiveState "$1") == @(inactive|failed) ]]
}

leaves_devices_open() {
	systemctl show -p DevicePolicy -p DeviceAllow "$unit" >/run/output && [[ $(</run/output) == DevicePolicy=auto ]]
}

runs_without_the_shim() {
	[[ $unit != "$postgres" ]] || follow postgresql-remove || return
	follow remove && ! follow check && is_confined_as_before
}

# try NAME COMMAND...
try() {
	finding=''
	check "$unit $1" "${@:2}"
}

test_shared_memory() {
	local plain_maxconn

	for unit in "${units[@]}"; do
		try "starts without the drop-in" starts_plain
		[[ $unit != haproxy ]] || plain_maxconn=$(maxconn)
		try "has the shim with it" takes_the_drop_in
		try "keeps its limits and its confinement" is_confined_as_before
		case $unit in
		redis-server | memcached)
			try "gains only netlink sockets" may_use_families 'AF_INET AF_INET6 AF_NETLINK AF_UNIX'
			;;
		*) try "may still use any kind of socket" may_use_families '~' ;;
		esac
		[[ $unit != haproxy ]] || try "keeps its $plain_maxconn" has_maxconn "$plain_maxconn"
		try "serves another user on shared memory" serves_on shm 127.0.0.1
		try "obeys sidelane off and on" with_client 127.0.0.1 goes_off_and_on
	done
	unit=redis-server
	try "serves a hardened unit that has the same drop-in" serves_a_hardened_unit
}

test_the_packages_layout() {
	move_sidelane_to_usr || die "could not move Sidelane to /usr"
	unit=redis-server
	try "has the shim from /usr too" takes_the_drop_in
	try "serves on shared memory with that" serves_on shm 127.0.0.1
}

# HAProxy has no device in its chroot.
test_rdma() {
	# Otherwise two ends in one guest would choose shared memory.
	printf '%s\n' '[global]' 'lanes = rdma' >/etc/sidelane.conf
	# libibverbs loads every provider that is listed, which is slow in emulation.
	find /etc/libibverbs.d -type f ! -name rxe.driver -delete
	for unit in redis-server memcached nginx "$postgres"; do
		try "restarts with the settings for RDMA" follow rdma
		[[ $unit == @(redis-server|memcached) ]] || try "may still open any device" leaves_devices_open
		try "serves another user on RDMA" serves_on rdma "$LAB_ADDR"
	done
}

test_removal() {
	for unit in redis-server "$postgres"; do
		try "is as it was once Sidelane is removed" runs_without_the_shim
	done
}

if [[ -z ${SIDELANE_LAB-} ]]; then
	run_in_lab "$@"
	exit
fi
unset "${!SIDELANE_@}"
PATH=/usr/local/bin:/usr/sbin:/usr/bin
cd / || exit
{ within 120 test -S /run/systemd/private && [[ $(</proc/1/comm) == systemd ]]; } || die "systemd did not start"
quietly systemctl start basic.target systemd-journald{.service,-dev-log.socket} || die "systemd did not boot"
quietly set_up_servers || die "could not set the servers up"
quietly install_sidelane || die "could not install Sidelane"
test_shared_memory
test_the_packages_layout
test_rdma
test_removal
finish
