#!/bin/bash
# Runs programs that use their sockets in unusual ways, each with its stock settings and the shim's,
# and checks their bytes and how few of them crossed the loopback device.
#
#   tests/reach.sh [TEXT]   the checks whose name contains TEXT
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=scripts/lib/containers.sh
. "$top/scripts/lib/containers.sh"
# shellcheck source=tests/support/servers.sh
. "$top/tests/support/servers.sh"

# Debian's is too old to send epoll_ctl through io_uring.
readonly node=$build/node/bin/node

if [[ ! -v CONTAINERS_HAVE_USERS ]]; then
	need_packages_for reach
	"$top/tests/servers.sh" --prepare || die "could not prepare the servers"
	[[ -x $node ]] || ! command -v micromamba >/dev/null ||
		quietly timeout 600 micromamba create -y -p "$build/node" -c conda-forge nodejs=26 ||
		die "could not install Node.js"
	exec "${on_own_host[@]}" "$0" "$@"
fi

# on_shared_memory CASE...: a case sets `payload` to the bytes that it moved.
on_shared_memory() {
	local before

	before=$(loopback_counter bytes)
	"$@" || return
	before=$(($(loopback_counter bytes) - before))
	((before < payload / 4)) || found "TCP carried $before bytes for a payload of $payload"
}

# Light requests at a slow pace give the connection time to move, however slow this host is.
grpc_echoes() {
	cat >echo.py <<-'END'
		import sys
		import time
		from concurrent.futures import ThreadPoolExecutor

		import grpc

		if sys.argv[1] == "serve":
		    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
		    handler = grpc.method_handlers_generic_handler("Test", {"Echo": echo})
		    server = grpc.server(ThreadPoolExecutor(2), [handler])
		    server.add_insecure_port(sys.argv[2])
		    server.start()
		    server.wait_for_termination()
		channel = grpc.insecure_channel(sys.argv[2], [("grpc.enable_http_proxy", 0)])
		call = channel.unary_unary("/Test/Echo")
		for _ in range(300):
		    assert call(b"light") == b"light"
		    time.sleep(0.002)
		with open("blob", "rb") as blob:
		    while part := blob.read(50000):
		        sys.stdout.buffer.write(call(part))
	END
	payload=$((2 * blob_size))
	start_server "${on_server[@]}" /usr/bin/python3 -I echo.py serve "$address:$port" &&
		client /usr/bin/python3 -I echo.py ask "$address:$port" && received blob
}

# fetches PORT: on one connection.
fetches() {
	cat blob blob blob blob >expected
	payload=$((4 * blob_size))
	client curl -qsSf --noproxy '*' --rate 400/s "http://$address:$1/empty?[1-200]" "http://$address:$1/blob?[1-4]" &&
		received expected
}

# node_serves WORKERS
node_serves() {
	cat >server.js <<-'END'
		const cluster = require('cluster');
		const fs = require('fs');
		const [workers, port, host] = process.argv.slice(2);

		if (cluster.isPrimary && workers > 0) {
		  for (let i = 0; i < workers; i++) cluster.fork();
		} else {
		  require('http')
		      .createServer((request, response) => response.end(fs.readFileSync(request.url.slice(1).split('?')[0])))
		      .listen(port, host);
		}
	END
	start_server "${on_server[@]}" "$node" server.js "$1" "$port" "$address" && fetches "$port"
}

# The global section is Debian's. The client, HAProxy and nginx are three users.
haproxy_forwards() {
	local backend=$port backend_server status=0

	nginx_command off
	start_server "${nginx[@]}" || return
	backend_server=$server server=''
	next_port
	mkdir -p jail
	printf '%s\n' global "chroot $work/jail" 'user haproxy' 'group nogroup' 'maxconn 100' defaults 'mode http' \
		'timeout connect 5s' 'timeout client 50s' 'timeout server 50s' 'listen front' "bind $address:$port" \
		"server nginx $address:$backend" >haproxy.cfg
	on_client=(setpriv --reuid postgres --regid nogroup --clear-groups "${on_client[@]}")
	start_server "${on_server[@]}" "$unpacked/usr/sbin/haproxy" -db -f haproxy.cfg && fetches "$port" &&
		is_hardened "$(pgrep -P "$server")" || status=$?
	kill "$backend_server"
	wait "$backend_server"
	return "$status"
}

# haproxy_bytes PATH-PATTERN
haproxy_bytes() {
	"$build/tools/sidelane" stat --summary --prometheus --program "$proxy" |
		awk "/^sidelane_program_bytes_total.*path=.$1/"' { bytes += $2 } END { printf "%.0f\n", bytes }'
}

# has_only_a_new_worker MASTER OLD-WORKER
has_only_a_new_worker() {
	[[ $(pgrep -P "$1") == +([0-9]) && $(pgrep -P "$1") != "$2" ]]
}

# The master executes itself anew at a reload. Here that comes during a download, which the old worker finishes.
reloads_twice() {
	local master worker round download size

	master=$(<haproxy.pid) size=$(stat -c %s large)
	for round in 1 2; do
		worker=$(pgrep -P "$master")
		rm -f client.out
		client curl -qsSf --noproxy '*' --limit-rate 16M "http://$address:$port/large" &
		download=$!
		eventually test -s client.out && kill -USR2 "$master" && wait $download && received large &&
			eventually has_only_a_new_worker "$master" "$worker" || return
		# HAProxy receives each byte and sends it.
		(($(haproxy_bytes .) > 2 * round * size && $(haproxy_bytes lane) > round * size / 2)) ||
			found "after reload $round, the metrics show $(haproxy_bytes .) bytes, $(haproxy_bytes lane) on lanes" || return
	done
}

haproxy_keeps_its_totals() {
	local backend=$port proxy=proxy-$$ backend_server status=0

	nginx_command off
	start_server "${nginx[@]}" || return
	backend_server=$server server=''
	next_port
	printf '%s\n' defaults 'mode http' 'timeout connect 5s' 'timeout client 50s' 'timeout server 50s' \
		'maxconn 100' 'listen front' "bind $address:$port" "server nginx $address:$backend" >haproxy.cfg
	cp "$unpacked/usr/sbin/haproxy" "$proxy"
	# sidelane stat knows the shim by its file's name.
	start_server env LD_PRELOAD="$shim" "$work/$proxy" -W -db -n 100 -p haproxy.pid -f haproxy.cfg &&
		eventually test -s haproxy.pid && eventually has_only_a_new_worker "$(<haproxy.pid)" '' && reloads_twice || status=$?
	kill "$backend_server"
	wait "$backend_server"
	return "$status"
}

is_hardened() {
	[[ $(<"/proc/$1/limits") == *'Max processes'+( )'0'+( )'0 '* && $(<"/proc/$1/status") == *NoNewPrivs:?1* &&
		/proc/$1/root -ef jail ]] || found "HAProxy has lost some of its hardening"
}

# The hook only gives the pack a slow start.
git_daemon_serves() {
	cat >pace <<-'END'
		"$@" | { for part in $(seq 300); do dd bs=1k count=1 status=none && sleep 0.002; done; cat; }
	END
	on_server+=(GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=uploadpack.packObjectsHook "GIT_CONFIG_VALUE_0=sh $work/pace")
	rm -rf origin copy
	git init -q origin && cp large origin && git -C origin add large &&
		git -C origin -c user.name=test -c user.email=test@localhost commit -qm test || return
	payload=$(stat -c %s large)
	start_server "${on_server[@]}" git daemon --listen="$address" --port="$port" --export-all --base-path="$work" &&
		client git clone -q "git://$address:$port/origin" copy && cp copy/large client.out && received large
}

# inetd_runs COMMAND: gives it the socket as fds 0 and 1.
inetd_runs() {
	payload=$((2 * $(stat -c %s large)))
	start_server "${on_server[@]}" socat "TCP4-LISTEN:$port,bind=$address,fork" "EXEC:$1,nofork" &&
		client socat -t 100 - "TCP4:$address:$port" < <(start_slowly 0.002 large) && received expected
}

sshd_echoes() {
	payload=$((2 * $(stat -c %s large)))
	start_sshd && client "${ssh[@]}" cat < <(start_slowly 0.002 large) && received expected
}

{ ip link set lo up && mount -t tmpfs tmpfs /run && cp /etc/passwd /run && mount --bind /run/passwd /etc/passwd; } ||
	die "could not set up the namespaces"
set_up_servers "${1-}" 127.0.0.1
usual=("${auto[@]}")
head -c 32M /dev/urandom >large
: >empty

try "gRPC's C core uses a lane" on_shared_memory grpc_echoes
if [[ -x $node ]]; then
	try "Node.js 26 uses a lane" on_shared_memory node_serves 0
	try "a worker of Node.js's cluster adopts a socket" on_shared_memory node_serves 2
else
	echo "# Node.js 26 is left out, since there is no micromamba to install it with"
fi
try "git daemon's child adopts the socket" on_shared_memory git_daemon_serves
try "a program that inetd would run adopts its standard streams" on_shared_memory inetd_runs 'dd bs=64k status=none'
if ((CONTAINERS_HAVE_USERS)); then
	try "HAProxy uses lanes in its chroot, with no new threads" on_shared_memory haproxy_forwards
	try "HAProxy's totals survive its reloads" haproxy_keeps_its_totals
	try "sshd's session uses a lane" on_shared_memory sshd_echoes
else
	echo "# HAProxy and sshd are left out, since only root can change user"
fi
((tried)) || die "no check's name contains '$wanted'"
finish
