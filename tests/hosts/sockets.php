<?php
// PHP opens its sockets extension with RTLD_DEEPBIND. That uses a stream that PHP's core made busy.
$listener = stream_socket_server("tcp://" . ($argv[1] ?? "127.0.0.1") . ":0");
$client = stream_socket_client("tcp://" . stream_socket_get_name($listener, false));
$server = stream_socket_accept($listener);
$loopback = fn() => (int)preg_split('/[\s:]+/', strstr(file_get_contents("/proc/net/dev"), "lo:"))[2];

function talk($send, $receive, $server)
{
	for ($i = 0; $i < 200; $i++) {
		$text = sprintf("%08d", $i);
		$send($text);
		fwrite($server, fread($server, 8));
		if ($receive() !== $text)
			exit(1);
	}
}

do {
	$before = $loopback();
	talk(fn($text) => fwrite($client, $text), fn() => fread($client, 8), $server);
} while ($loopback() - $before > 20);
$socket = socket_import_stream($client);
$before = $loopback();
talk(fn($text) => socket_write($socket, $text), fn() => socket_read($socket, 8), $server);
echo $loopback() - $before > 20 ? "tcp\n" : "lane\n";
