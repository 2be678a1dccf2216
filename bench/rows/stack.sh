# The rows that set a web service of five programs on shared memory against loopback TCP, unpinned.
# shellcheck shell=bash disable=SC2154,SC2034 # These are runs for host.sh, and share its variables.

section load host wrk nodejs openssl redis-tools libc-ares2 libevent-2.1-7 "${postgres_needs[@]}"
row stack '>=1.08' 'nginx with TLS, Node.js, Redis, PgBouncer and PostgreSQL, under wrk' against_tcp_in_tiers

readonly tiers=(nginx node redis pgbouncer postgres) stack_seconds=5 stack_warm_up=3
declare -A tier_port=()

# start_tier NAME COMMAND...: returns once it listens on $port.
start_tier() {
	tier_port[$1]=$port
	start_live "$@"
	await_listener "${live[$1]}" && next_port
}

start_data_tiers() {
	local bouncer=$work/initdb/pgbouncer

	start_postgres "${as_server[@]}" || return
	tier_port[postgres]=$port
	next_port
	echo '"postgres" ""' >"$bouncer.users"
	printf '%s\n' '[databases]' "postgres = host=$address port=${tier_port[postgres]}" '[pgbouncer]' \
		"listen_addr = $address" "listen_port = $port" 'unix_socket_dir =' 'auth_type = trust' \
		"auth_file = $bouncer.users" 'pool_mode = transaction' 'default_pool_size = 4' >"$bouncer.ini"
	start_tier pgbouncer "${as_database_owner[@]}" "${as_server[@]}" "$work/root/usr/sbin/pgbouncer" -q \
		"$bouncer.ini" || return
	configure_redis
	start_tier redis "${redis[@]}"
}

start_web_tiers() {
	[[ -e $work/tls.pem ]] || quietly openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
		-subj /CN=bench -keyout "$work/tls.key" -out "$work/tls.pem" || return
	start_tier node "${as_server[@]}" node "$top/bench/stack.js" "$address" "$port" "${tier_port[redis]}" \
		"${tier_port[pgbouncer]}" || return
	configure_nginx front "upstream app { server $address:${tier_port[node]}; keepalive 64;
			keepalive_requests 100000000; }
		server { listen $address:$port ssl; ssl_certificate $work/tls.pem; ssl_certificate_key $work/tls.key;
			location / { proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; } }"
	start_tier nginx "${nginx[@]}"
}

# Prints a process and all its descendants.
family_of() {
	local child

	echo "$1"
	for child in $(pgrep -P "$1"); do
		family_of "$child"
	done
}

tier_cpu_time() {
	# shellcheck disable=SC2046 # The ids are separate words.
	cpu_time $(family_of "${live[$1]:-$server}")
}

host_stack() {
	local tier load used
	local -A before=()

	start_data_tiers && start_web_tiers || return
	load=(wrk -t 1 -c 32 --latency "https://$address:${tier_port[nginx]}/")
	# Node.js compiles its code as it runs.
	keep_server=1 run_host_client "${load[@]}" -d $stack_warm_up || return
	for tier in "${tiers[@]}"; do
		before[$tier]=$(tier_cpu_time "$tier")
	done
	keep_server=1 run_host_client "${load[@]}" -d $stack_seconds && read_wrk || return
	for tier in "${tiers[@]}"; do
		used=$(($(tier_cpu_time "$tier") - ${before[$tier]}))
		sample "$tier" "$(calculate "$used / 1e3 / $requests")" || return
	done
	stop_live
	stop_server
	# On TCP a request takes ten packets. Each of wrk's new connections leaves TCP its first calls.
	most_packets=$((32 * 150 + requests))
}

against_tcp_in_tiers() {
	local tier

	obtain_servers || return
	[[ -d $work/initdb ]] || prepare_pgbench || return
	copy_for_others "$shim" && alternate 'shm tcp' host_run any stack || return
	compare '' rate /s 'ours / peer' "$target"
	compare p99 p99 ' us' 'ours / peer' -
	compare CPU cpu ' us' 'ours / peer' '<=0.92' 'Of both cores, with wrk'
	for tier in "${tiers[@]}"; do
		compare "CPU of $tier" "$tier" ' us' 'ours / peer' '<=1'
	done
}
