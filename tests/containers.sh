#!/bin/bash
# Runs Debian's servers between containers that are made of namespaces, by each route, and checks
# their bytes and how few of them crossed the containers' devices. Then it tries to confuse the shim.
#
#   tests/containers.sh [TEXT]   the checks whose name contains TEXT
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=scripts/lib/containers.sh
. "$top/scripts/lib/containers.sh"
# shellcheck source=scripts/lib/unpack.sh
. "$top/scripts/lib/unpack.sh"

rerun_on_own_host containers "$@"

readonly wanted=${1-} client_limit=60 service_address=10.96.0.1 mesh_address=10.96.0.2 proxy_port=15001
readonly twin_network=10.99.0 rows=4000
port=7000 finding='' started=() on_server=() on_client=() inside=() key=()

explain() {
	local file

	[[ -z $finding ]] || echo "$finding"
	for file in *.err; do
		[[ ! -s $file ]] || tail -n 5 "$file" | cut -c -200 | sed "s/^/$file: /"
	done
}

stop_programs() {
	local pid

	for pid in "${started[@]}"; do
		stop_inside "$pid"
	done
	started=()
}

# with_shim ARRAY CONTAINER [VARIABLE=VALUE...]
with_shim() {
	local -n shimmed=$1

	enter "$1" "$2"
	shimmed+=("LD_PRELOAD=$work/shim.so" SIDELANE_LOG=info "${@:3}")
}

# start NAME COMMAND...: its output goes to NAME.out and NAME.err.
start() {
	timeout -s KILL 200 "${@:2}" </dev/null >"$1.out" 2>"$1.err" &
	started+=($!)
}

# serve COMMAND...
serve() {
	start server "${on_server[@]}" "$@"
	eventually container_listens server "$port"
}

client() {
	timeout -s KILL $client_limit "${on_client[@]}" "$@" >client.out 2>>client.err ||
		found "${1##*/} failed with status $?"
}

received() {
	cmp -s "$1" client.out || found "the client got wrong bytes: $(cmp "$1" client.out 2>&1)"
}

prints() {
	# shellcheck disable=SC2053 # It is a pattern.
	[[ $(<"${2:-client.out}") == $1 ]] || found "it printed '$(<"${2:-client.out}")', not '$1'"
}

# Each route sets `to` and `to_port`, at which the client reaches the server's port.

by_bridge() {
	to=${address_of[server]} to_port=$port
}

# translate ADDRESS: also gives the connection a random source port, at the bridge's address.
translate() {
	local rule="ip daddr $1 tcp dport $((port + 1000)) dnat to ${address_of[server]}:$port"

	to=$1 to_port=$((port + 1000))
	nft "add rule nat prerouting $rule; add rule nat output $rule"
}

by_service_address() {
	translate $service_address
}

by_published_port() {
	translate $bridge_address
}

by_ipv6_service_address() {
	local name

	to=fd00:96::1 to_port=$((port + 1000))
	echo 1 >/proc/sys/net/ipv6/conf/all/forwarding && ip address add fd00:88::1/64 dev bridge0 nodad || return
	for name in server client; do
		on_network_of $name ip address add "fd00:88::${address_of[$name]##*.}/64" dev eth0 nodad &&
			on_network_of $name ip route add default via fd00:88::1 || return
	done
	nft "add table ip6 nat; add chain ip6 nat prerouting { type nat hook prerouting priority -100; }
		add chain ip6 nat postrouting { type nat hook postrouting priority 100; }
		add rule ip6 nat prerouting ip6 daddr $to tcp dport $to_port dnat to [fd00:88::${address_of[server]##*.}]:$port
		add rule ip6 nat postrouting ct status dnat masquerade fully-random"
}

# A sidecar in the client's network namespace takes the connection, and makes one of its own.
by_mesh() {
	to=$mesh_address to_port=$port
	with_shim inside sidecar "$@"
	start proxy "${inside[@]}" socat -b 65536 -t 100 \
		"TCP4-LISTEN:$proxy_port,fork,reuseaddr,nodelay" "TCP4:${address_of[server]}:$port,nodelay"
	eventually container_listens client $proxy_port
}

bytes_on_tcp() {
	echo $(($(container_counter client eth0 bytes) + $(container_counter client lo bytes)))
}

# on_lanes ROUTE CASE...: a case sets `payload` to the bytes that it moved.
on_lanes() {
	local before payload

	before=$(bytes_on_tcp)
	"$1" && "${@:2}" || return
	before=$(($(bytes_on_tcp) - before))
	((before < payload / 10)) || found "TCP carried $before bytes for a payload of $payload"
}

# has_lanes COUNT LOG: a connection counts only if it has not returned since, as a stalled one does.
has_lanes() {
	awk -v wanted="$1" '/ on (a lane|TCP) / { is_up[$2 $4] = /on a lane/ }
		END { for (hop in is_up) wanted -= is_up[hop]; exit wanted > 0 }' "$2" 2>/dev/null
}

# Whether each of the client's hops is on a lane.
has_moved() {
	has_lanes 1 client.err && { [[ ! -e proxy.err ]] || has_lanes 2 proxy.err; }
}

# requests LIGHT HEAVY: prints the first at a slow pace until the connection has moved, and then the
# second many times. So the result does not depend on how fast this host is.
# shellcheck disable=SC2046 # Each number is one repeat.
requests() {
	local deadline=$((SECONDS + client_limit / 2))

	until has_moved || ((SECONDS >= deadline)); do
		printf "$1\n%.0s" {1..5}
		sleep 0.005
	done
	printf "$2\n%.0s" $(seq $rows)
}

# Without the answers to the light requests.
received_pages() {
	yes "$(<page)" | head -n $rows >expected
	payload=$(stat -c %s expected)
	sed -i '/^light$/d' client.out && received expected
}

redis_answers() {
	serve "$work/root/usr/bin/redis-server" --port "$port" --protected-mode no --save '' &&
		client redis-cli -h "$to" -p "$to_port" set key "$(<page)" &&
		client redis-cli -h "$to" -p "$to_port" < <(requests 'echo light' 'get key') && received_pages
}

postgres_answers() {
	rm -rf cluster
	tar -xf "$build/servers/cluster.tar" --no-same-owner && echo 'host all all all trust' >>cluster/pg_hba.conf || return
	((!CONTAINERS_HAVE_USERS)) || chown -R "${user_of[server]}" cluster
	serve "$work/root/$postgres_bin/postgres" -D cluster -h '*' -p "$port" -k '' -F -c jit=off \
		-c shared_buffers=1MB -c dynamic_shared_memory_type=mmap -c "test.page=$(<page)" &&
		eventually grep -q 'ready to accept connections' server.err &&
		client "$work/root/$postgres_bin/psql" -XAt -h "$to" -p "$to_port" -U postgres \
			< <(requests "select 'light';" 'show test.page;') && received_pages
}

start_nginx() {
	local kind

	{
		echo "daemon off; worker_processes 2; pid $work/spool/nginx.pid; error_log stderr; events {}"
		echo "http { access_log off; sendfile on; keepalive_requests 100000;"
		for kind in client_body fastcgi proxy scgi uwsgi; do
			echo "${kind}_temp_path $work/spool/$kind;"
		done
		echo "server { listen $port; root $work; } }"
	} >nginx.conf
	serve "$work/root/usr/sbin/nginx" -e stderr -c "$work/nginx.conf"
}

# The requests are pipelined, and the server closes after the last.
nginx_answers() {
	local version=$' HTTP/1.1\nHost: server\n'

	start_nginx && client socat -t $client_limit - "TCP4:$to:$to_port,nodelay,shut-none" < <(
		requests "HEAD /page$version" "GET /page$version"
		echo $'HEAD /page HTTP/1.0\n'
	) || return
	sed -i '/\r$/d' client.out && received_pages
}

# Reads slowly until the connection has moved.
take_download() {
	until has_moved; do
		dd bs=256k count=1 status=none | tee chunk
		[[ -s chunk ]] || return
		sleep 0.002
	done
	cat
}

# No request follows the first, so the client has no bytes to prove itself with.
nginx_sends_one_file() {
	local before

	before=$(bytes_on_tcp)
	start_nginx && "${on_client[@]}" curl -qsSf -m $client_limit --noproxy '*' "http://$to:$to_port/large" 2>client.err |
		take_download >client.out || return
	received large && (($(bytes_on_tcp) - before < $(stat -c %s large) * 3 / 4))
}

# talks PATTERN MODE [SERVER-ARGUMENT]
talks() {
	serve "$work/talk" serve "$port" server "${@:3}" && client "$work/talk" "$2" "$to" "$to_port" 0 "${patience:-30}" &&
		prints "$1"
}

# by ROUTE COMMAND...
by() {
	"$1" && "${@:2}"
}

# in_directory DIRECTORY COMMAND...
in_directory() {
	on_server+=("SIDELANE_DIRECTORY=$1") on_client+=("SIDELANE_DIRECTORY=$1")
	"${@:2}"
}

mesh_needs_no_directory() {
	by_mesh SIDELANE_DIRECTORY=none && in_directory none talks 'server shm' "$1"
}

client_is_on_the_host() {
	on_client=(env "LD_PRELOAD=$work/shim.so")
	by_published_port && talks 'server shm' ask
}

without_timestamps() {
	local status=0

	on_network_of client sysctl -qw net.ipv4.tcp_timestamps="$1" && "${@:2}" || status=$?
	on_network_of client sysctl -qw net.ipv4.tcp_timestamps=1
	return "$status"
}

lacks_a_secret() {
	by_bridge && patience=12 talks 'server no-timestamp' ask &&
		{ grep -q 'on TCP (no-timestamp)' server.err || found "the server did not name the cause"; }
}

keys_differ() {
	on_client+=("SIDELANE_KEY_FILE=$work/key")
	by_bridge && patience=3 talks 'server key' ask
}

client_inherits() {
	on_client+=(bash -c "exec 3<>/dev/tcp/${address_of[server]}/$port && exec \"\$@\"" bash)
	to=on-fd to_port=3
	talks 'server shm' ask
}

server_inherits() {
	serve socat "TCP4-LISTEN:$port,nodelay" EXEC:cat,nofork &&
		client socat -t $client_limit - "TCP4:$to:$to_port,nodelay" < <(requests light "$(<page)") && received_pages
}

in_time_namespace() {
	on_client=(unshare --time --monotonic 100000 --fork "${on_client[@]}")
	"$@"
}

# unusable MOUNT-OPTIONS
unusable() {
	local directory=/run/unusable-$port

	mount --mkdir -t tmpfs -o "$1" tmpfs $directory && by_bridge &&
		patience=12 in_directory $directory talks 'server no-peer' ask &&
		{ grep -q 'on TCP (no-directory).*full or not writable' server.err || found "the server did not name the cause"; }
}

# The entries of a server that was killed while it listened, under the names that the next will need.
stale_entries_go() {
	local directory=/run/stale

	mkdir -m 777 $directory && by_bridge || return
	timeout 0.2 socat "UNIX-LISTEN:$directory/sidelane3-old,unlink-close=0" - </dev/null
	cp -a $directory/sidelane3-old $directory/sidelane3-recent
	cp -a $directory/sidelane3-old $directory/another-programs
	touch -d '2 minutes ago' $directory/{sidelane3-old,another-programs}
	in_directory $directory talks 'server shm' ask && ls $directory >client.out &&
		prints $'another-programs\nsidelane3-recent'
}

# An entry that is a link to another socket must not be dialled, nor one to a file be opened to all.
links_are_not_followed() {
	local directory=/run/links from=$((port + 20000))

	mkdir -m 777 $directory && by_bridge || return
	start bait socat -u "UNIX-LISTEN:/run/bait,type=5,perm=666" -
	eventually test -S /run/bait && ln -s /run/bait "$directory/sidelane3-$(printf %x $from)" || return
	in_directory $directory serve "$work/talk" serve "$port" server &&
		client "$work/talk" ask "$to" "$to_port" $from && prints 'server shm' && prints '' bait.out
}

# with_key COMMAND...: the third container and the twins get it too.
with_key() {
	local key=("SIDELANE_KEY_FILE=$work/key")

	on_server+=("${key[@]}") on_client+=("${key[@]}")
	"$@"
}

# third_container_fails MODE ask|stream: only the stranger can bring the two ends together.
third_container_fails() {
	local servers=/run/servers-$port clients=/run/clients-$port

	mkdir -m 777 $servers $clients && by_bridge || return
	enter inside stranger
	start stranger "${inside[@]}" "$work/stranger" "$1" $servers $clients ${key[0]:+"$(<key)"}
	on_server+=(SIDELANE_MEMORY=64k "SIDELANE_DIRECTORY=$servers")
	on_client+=(SIDELANE_MEMORY=64k "SIDELANE_DIRECTORY=$clients")
	patience=3 talks 'server !(shm)' "$2" unsplit && prints '' stranger.err && prints 'has met both*' stranger.out || return
	if ((${#key[@]})); then
		grep -qE '\((proof|peer)\)' client.err || found "the two ends never got as far as the challenge"
	else
		! grep -q memory stranger.out || found "the stranger got the memory"
	fi
}

# through_plain_proxy ask|stream: each end is a third container to the other's connection, and
# as well placed as one can be. It has the same port, bytes and counts, sees the size of each piece
# that the other sends, and has the proxy send pieces of any size. A proxy that runs first on the
# same core passes each piece on in time.
through_plain_proxy() {
	local from=$((port + 20000)) core=(taskset -c "$(taskset -cp $$ | grep -o '[0-9]*$')") first=(chrt -f 1)

	"${first[@]}" true 2>/dev/null || first=()
	on_server=("${core[@]}" "${on_server[@]}") on_client=("${core[@]}" "${on_client[@]}")
	enter inside stranger
	start proxy "${core[@]}" "${first[@]}" "${inside[@]}" socat "TCP4-LISTEN:$port,nodelay" \
		"TCP4:${address_of[server]}:$port,nodelay,sourceport=$from"
	eventually container_listens stranger "$port" && serve "$work/talk" serve "$port" server &&
		client "$work/talk" "$1" "${address_of[stranger]}" "$port" $from 3
}

# has_met: the two ends got as far as checking each other.
has_met() {
	grep -qE 'refused a process|\((proof|peer)\)' "$1.err" || found "the two ends never met"
}

proxy_is_not_bypassed() {
	through_plain_proxy "$1" && prints 'server !(shm)' && has_met client
}

sends_stay_whole() {
	through_plain_proxy ask && { ! grep -q 'sends were split' client.err || found "sends were split"; } && has_met client
}

squatter_fails() {
	local directory=/run/squatted-$port from=$((port + 20000))

	mkdir -m 1777 $directory && "$1" || return
	enter inside stranger
	start stranger "${inside[@]}" "$work/stranger" squat $directory $from
	eventually grep -q 'has the names' stranger.out && in_directory $directory serve "$work/talk" serve "$port" server &&
		client "$work/talk" ask "$to" "$to_port" $from 8 && prints 'server shm' && prints '' stranger.err
}

# twins PATTERN ask|stream DIRECTORY...: of the first client, its server, the second client and its server.
twins() {
	local directories=("${@:3}") twin clients=()

	install -d -m 1777 "${directories[@]}"
	for twin in 0 1; do
		with_shim inside "server$twin" "SIDELANE_DIRECTORY=${directories[2 * twin + 1]}" "${key[@]}"
		start "server$twin" "${inside[@]}" "$work/talk" serve "$port" "server$twin"
		eventually container_listens "server$twin" "$port" || return
	done
	for twin in 0 1; do
		with_shim inside "client$twin" "SIDELANE_DIRECTORY=${directories[2 * twin]}" "${key[@]}"
		timeout -s KILL $client_limit "${inside[@]}" "$work/talk" "$2" $twin_network.1 "$port" $((port + 20000)) \
			"${patience:-30}" >"client$twin.out" 2>"client$twin.err" &
		clients+=($!)
	done
	wait "${clients[@]}"
	prints "server0 $1" client0.out && prints "server1 $1" client1.out
}

# Each client shares a directory only with the other's server.
crossed_twins() {
	patience=3 twins '!(shm)' "$1" /run/{one,other,other,one} || return
	has_met client0
}

add_twins() {
	local twin

	for twin in 0 1; do
		add_namespace "server$twin" && add_namespace "client$twin" &&
			ip link add eth0 netns "${holder_of[server$twin]}" type veth \
				peer name eth0 netns "${holder_of[client$twin]}" &&
			give_address "server$twin" $twin_network.1 && give_address "client$twin" $twin_network.2 || return
	done
}

set_up() {
	work=$(mktemp -d)
	trap 'stop_programs; stop_containers; umount -q "$work/root"; rm -rf "$work"' EXIT
	umask 022
	# Other users may be unable to reach the build directory.
	chmod 755 "$work" && cd "$work" && mkdir -m 777 spool && cp "$shim" shim.so &&
		mount --bind --mkdir "$build/servers/root" root &&
		cc -I "$top/include" "$top/tests/containers/talk.c" -o talk &&
		cc -D_GNU_SOURCE -I "$top/src" "$top"/{tests/containers/stranger.c,src/core/blake2s.c} -o stranger &&
		echo "a key for every container" >key &&
		head -c 64M /dev/urandom >large && { head -c 3k large | base64 -w 0 && echo; } >page &&
		start_bridge "$work" && add_container server && add_container client && add_container stranger &&
		add_twins || return
	holder_of[sidecar]=${holder_of[client]} user_of[sidecar]=1337
	ip route add ${service_address%.*}.0/24 dev bridge0 &&
		nft "add table nat; add chain nat prerouting { type nat hook prerouting priority -100; }
			add chain nat output { type nat hook output priority -100; }
			add chain nat postrouting { type nat hook postrouting priority 100; }
			add rule nat postrouting ct status dnat masquerade fully-random" &&
		on_network_of client nft "add table nat; add chain nat output { type nat hook output priority -100; }
			add rule nat output ip daddr $mesh_address ip protocol tcp redirect to :$proxy_port"
}

try() {
	[[ $1 == *"$wanted"* ]] || return 0
	with_shim on_server server
	with_shim on_client client
	finding='' port=$((port + 1))
	rm -f ./*.{out,err}
	check "$@"
	stop_programs
}

set_up || die "could not make the containers"
for route in bridge service_address published_port mesh; do
	try "Redis by ${route/_/ }" on_lanes "by_$route" redis_answers
	try "PostgreSQL by ${route/_/ }" on_lanes "by_$route" postgres_answers
	try "nginx by ${route/_/ }" on_lanes "by_$route" nginx_answers
	try "one download from nginx by ${route/_/ }" by "by_$route" nginx_sends_one_file
done
try "Redis by an IPv6 service address" on_lanes by_ipv6_service_address redis_answers
for kind in ask stream; do
	try "messages arrive whole, and a killed peer ends the stream ($kind)" by by_service_address \
		talks 'server shm' $kind unsplit
	try "twins get lanes of their own ($kind)" twins shm $kind /run/{sidelane,sidelane,sidelane,sidelane}
	try "twins that meet each other's ends stay on TCP ($kind)" crossed_twins $kind
	try "so do twins that a key takes as far as the challenge ($kind)" with_key crossed_twins $kind
	try "a third container that relays gets nothing ($kind)" third_container_fails relay $kind
	try "nor does a third container that has the key ($kind)" with_key third_container_fails relay $kind
done
try "a third container that knows the bytes has no send split" sends_stay_whole
try "a third container that sees the sizes cannot pose as the receiver" proxy_is_not_bypassed stream
try "a third container that chooses the bytes cannot pose as their sender" proxy_is_not_bypassed ask
for route in bridge service_address; do
	try "a third container that comes first costs no lane by ${route/_/ }" squatter_fails "by_$route"
done
try "a third container that spoils the memory resets nothing" with_key third_container_fails scribble ask
try "a third container that answers nobody holds nothing up" third_container_fails stall ask
try "after a kill, a forked process goes on" by by_service_address talks 'server shm' inherit
try "after a kill, the next program gets what was unread" by by_bridge talks 'shm server' pass
try "a mesh's redirect needs no directory" mesh_needs_no_directory ask
try "a client on the host reaches a published port" client_is_on_the_host
try "a server that reads its own SYNs gets them, and lanes" by by_service_address talks 'server shm' ask keeping-syns
for setting in 0 2; do
	try "tcp_timestamps=$setting means TCP, and both ends say so" without_timestamps $setting lacks_a_secret
	try "tcp_timestamps=$setting will do with a key" without_timestamps $setting with_key by by_bridge talks 'server shm' ask
done
try "keys that differ are named as the reason" keys_differ
try "a client that inherits its socket gets a lane" client_inherits
try "a server that inherits its socket gets a lane" on_lanes by_service_address server_inherits
try "a client whose clock differs from the kernel's gets a lane" in_time_namespace by by_service_address talks 'server shm' ask
try "without the directory it stays on TCP, and says so" in_directory /run/missing by by_bridge talks 'server no-directory' ask
try "a read-only directory means TCP" unusable ro
try "a full directory means TCP" unusable nr_inodes=1
try "stale entries are removed, and no others" stale_entries_go
try "links in the directory are not followed" links_are_not_followed
finish
