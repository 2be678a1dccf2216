# Runs Debian's servers and their clients in a lab guest or in namespaces, and tells what carried their bytes.
# shellcheck shell=bash disable=SC2034
#
# It needs tap.sh.

: "${top:?}" "${build:?}" "${shim:?}"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"
# shellcheck source=scripts/lib/unpack.sh
. "$top/scripts/lib/unpack.sh"

# The guest mounts $prepared/root at $unpacked.
readonly prepared=$build/servers unpacked=/run/servers
declare payload
readonly blob_size=$((2 << 20)) client_limit=30
readonly part_size=$((blob_size / 4))

# add_account NAME NUMBER: in a guest or a mount namespace, whose /etc/passwd is thrown away.
add_account() {
	grep -q "^$1:" /etc/passwd || echo "$1:*:$2:$2::/:/bin/sh" >>/etc/passwd
}

# set_up_guest TEXT
set_up_guest() {
	[[ -n ${SIDELANE_LAB-} ]] || die "this changes accounts and devices, so run it through scripts/lab"
	set_up_servers "$1"
}

# set_up_servers TEXT [ADDRESS]: only the checks whose name contains the text will run.
set_up_servers() {
	[[ -e $prepared/complete ]] || die "run tests/servers.sh --prepare on the host first"
	wanted=$1 tried=0
	unset SIDELANE_MODE SIDELANE_LANES SIDELANE_LOG
	start_measuring "${2-}"
	umask 022
	chmod 755 "$work"
	cd "$work" || die "cannot enter $work"
	add_account postgres 64001
	add_account sshd 64002
	add_account ordinary 64003
	add_account haproxy 64004
	# Other users may be unable to reach the build directory.
	cp "$shim" "$work/shim.so" || die "the shim is not built"
	mountpoint -q $unpacked || mount --bind --mkdir "$prepared/root" $unpacked || die "cannot mount $unpacked"
	head -c $blob_size /dev/urandom >blob
	base64 -w 0 blob | head -c $part_size >part
	auto=(env LD_PRELOAD="$work/shim.so")
	eager=(env SIDELANE_MODE=eager SIDELANE_LANES=rdma LD_PRELOAD="$work/shim.so")
	usual=("${eager[@]}")
	ordinary=(setpriv --reuid ordinary --regid nogroup --clear-groups)
}

explain() {
	local file

	[[ -z $finding ]] || echo "$finding"
	for file in server.out server.err client.err log; do
		[[ ! -s $file ]] || tail -n 5 "$file" | cut -c -200 | sed "s/^/$file: /"
	done
}

# client COMMAND...: its output goes to client.out and client.err.
client() {
	timeout -k 2 $client_limit "${on_client[@]}" "$@" >client.out 2>>client.err ||
		found "${1##*/} failed with status $?"
}

# received FILE: the last client printed exactly that.
received() {
	cmp -s "$1" client.out || found "the client got wrong bytes: $(cmp "$1" client.out 2>&1)"
}

silent() {
	[[ ! -s server.err && ! -s client.err ]] || found "something was printed on standard error"
}

# measure CASE...: sets `packets` and `tcp_bytes`. A case sets `payload` to the bytes that it moved.
# TCP to the guest's own address crosses the loopback device, and RDMA does not.
measure() {
	local counter=/sys/class/net/lo/statistics/tx_bytes

	packets=$(rdma_packets) tcp_bytes=$(<$counter)
	"$@" || return
	stop_server
	packets=$(($(rdma_packets) - packets)) tcp_bytes=$(($(<$counter) - tcp_bytes))
}

wrong_carrier() {
	found "the $payload bytes were right, but took $packets RDMA packets and $tcp_bytes bytes of TCP"
}

# on_a_lane CASE...
on_a_lane() {
	measure "$@" || return
	((packets >= payload * 3 / 4 / largest_packet && tcp_bytes < payload / 4)) || wrong_carrier
}

# nginx_command DAEMON: writes the configuration and sets `nginx`.
nginx_command() {
	local kind

	{
		echo "daemon $1; user ordinary nogroup; worker_processes 2; pid $work/nginx.pid;"
		echo "error_log stderr; events {} http { access_log off; sendfile on;"
		for kind in client_body fastcgi proxy scgi uwsgi; do
			echo "${kind}_temp_path $work/nginx-$kind;"
		done
		echo "server { listen $address:$port reuseport; root $work; } }"
	} >nginx.conf
	rm -f nginx.pid
	nginx=("${on_server[@]}" "$unpacked/usr/sbin/nginx" -e stderr -c "$work/nginx.conf")
}

has_two_workers() {
	[[ -s nginx.pid && $(pgrep -c -P "$(<nginx.pid)" -u ordinary) == 2 ]]
}

# Sets `ssh` to the command that reaches it.
start_sshd() {
	mkdir -p /run/sshd && install -m 600 "$prepared"/{host,user}-key . &&
		install -m 644 "$prepared/user-key.pub" . || return
	echo "[$address]:$port $(<"$prepared/host-key.pub")" >known-hosts
	ssh=(ssh -F none -i user-key -p "$port" -o BatchMode=yes -o KexAlgorithms=curve25519-sha256
		-o "UserKnownHostsFile $work/known-hosts" "ordinary@$address")
	start_server "${on_server[@]}" "$unpacked/usr/sbin/sshd" -D -e -f /dev/null -h "$work/host-key" \
		-o "ListenAddress $address:$port" -o "AuthorizedKeysFile $work/user-key.pub" \
		-o 'StrictModes no' -o 'PidFile none'
}

# start_slowly PAUSE FILE: prints 200 short lines and then the file, and leaves the same in `expected`.
start_slowly() {
	local line

	{
		for line in {1..200}; do
			echo "a short line, with the number $line"
			# Starting sleep for each line would take a loaded guest longer than the client's limit.
			read -rt "$1"
		done <> <(:)
		cat "$2"
	} | tee expected
}

# redis_reports TEXT: asks beside the connections under test.
redis_reports() {
	[[ $(timeout 10 redis-cli -s redis.socket info) == *"$1"* ]]
}

# try NAME COMMAND...: a check, if it was asked for. Both ends run under `usual` unless it says otherwise.
try() {
	[[ $1 == *"$wanted"* ]] || return 0
	on_server=("${usual[@]}") on_client=("${usual[@]}")
	finding='' tried=$((tried + 1)) port=$((port + 1))
	rm -f {server,client}.{out,err} log
	check "$@"
	stop_server
}
