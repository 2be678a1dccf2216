# The rows that set whole services on shared memory against loopback TCP, unpinned.
# shellcheck shell=bash disable=SC2154,SC2034 # These are runs for host.sh, and share its variables.

section host host wrk "${postgres_needs[@]}"
row pgbench '>=1.3' 'PostgreSQL, pgbench -S, 1 client' against_tcp_with_tail pgbench
row pgbench-4 '>=1.3' 'PostgreSQL, pgbench -S, 4 clients' against_tcp_with_tail pgbench -c 4 -j 2
row nginx '>=1.3' 'wrk through an nginx proxy' against_tcp_with_tail nginx

readonly pgbench_seconds=3

# Copies the servers to $work/root, from the build directory once they have been downloaded.
obtain_servers() {
	local cache=$programs/servers

	[[ ! -d $work/root ]] || return 0
	if [[ ! -e $cache/complete || ! -e $cache/root/usr/sbin/pgbouncer ]]; then
		rm -rf "$cache"
		mkdir "$cache" && unpack_packages "$cache" nginx postgresql-15 postgresql-client-15 pgbouncer &&
			touch "$cache/complete" || return
	fi
	chmod 755 "$work" && cp -a "$cache/root" "$work"
}

# start_postgres [WRAPPER...]: sets `pgbench` to the command that reaches it.
start_postgres() {
	local bin=$work/root/$postgres_bin to=(-h "$address" -p "$port" -U postgres)
	local deadline=$((SECONDS + listen_limit))

	pgbench=("$bin/pgbench" "${to[@]}" postgres)
	start_server env -C "$work/initdb" "${as_database_owner[@]}" "$@" "$bin/postgres" -D cluster \
		-h "$address" -p "$port" -k '' -F -c jit=off -c autovacuum=off || return
	until "$bin/pg_isready" -q "${to[@]}"; do
		((SECONDS < deadline)) || run_failed "PostgreSQL was not ready in $listen_limit s" || return
		sleep 0.05
	done
}

prepare_pgbench() {
	next_port
	make_cluster "$work" && start_postgres || return
	quietly timeout "$run_limit" "${pgbench[@]}" -i || run_failed "could not fill the database" || return
	stop_server
}

host_pgbench() {
	rm -f "$work"/latency.*
	start_postgres "${as_server[@]}" &&
		run_host_client "${pgbench[@]}" "$@" -S -n -T $pgbench_seconds -l --log-prefix "$work/latency" || return
	requests=$(awk '/actually processed/ { print $NF }' "$work/client.out")
	rate=$(awk '$1 == "tps" { print $3 }' "$work/client.out")
	sample p99 "$(cut -d ' ' -f 3 "$work"/latency.* | sort -n |
		awk '{ v[NR] = $1 } END { print v[int(NR * 0.99) + 1] }')"
}

# configure_nginx NAME DIRECTIVES: sets `nginx` to the command, for one worker on $port.
configure_nginx() {
	local kind

	{
		echo "daemon off; pid $work/$1.pid; error_log stderr; events {}"
		echo "http { access_log off; keepalive_requests 100000000;"
		for kind in client_body fastcgi proxy scgi uwsgi; do
			echo "${kind}_temp_path $work/nginx-$kind;"
		done
		echo "$2 }"
	} >"$work/$1.conf"
	nginx=("${as_server[@]}" "$work/root/usr/sbin/nginx" -e stderr -c "$work/$1.conf")
}

host_nginx() {
	local backend=$address:$port

	configure_nginx backend "server { listen $backend; return 200 '$(printf %064d 0)'; }"
	start_live backend "${nginx[@]}"
	await_listener "${live[backend]}" || return
	next_port
	configure_nginx proxy "upstream backend { server $backend; keepalive 32; keepalive_requests 100000000; }
		server { listen $address:$port; location / {
			proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Connection ''; } }"
	start_server "${nginx[@]}" && run_host_client wrk --latency "http://$address:$port/" || return
	stop_live
	read_wrk
}

read_wrk() {
	! grep -qE 'Non-2xx|Socket errors' "$work/client.out" || run_failed "some requests failed" || return
	requests=$(awk '/requests in/ { print $1 }' "$work/client.out")
	rate=$(awk '$1 == "Requests/sec:" { print $2 }' "$work/client.out")
	sample p99 "$(awk '$1 == "99%" { print $2 * ($2 ~ /us/ ? 1 : $2 ~ /ms/ ? 1e3 : 1e6) }' "$work/client.out")"
}

# against_tcp_with_tail PROGRAM [ARGUMENT...]
against_tcp_with_tail() {
	obtain_servers || return
	[[ $1 != pgbench || -d $work/initdb ]] || prepare_pgbench || return
	against_tcp any "$@" || return
	compare p99 p99 ' us' 'ours / peer' '<=1'
}
