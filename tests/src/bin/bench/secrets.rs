//! Measures requests from a container to a host that has a secret, beside those to a host that has none.

use std::time::Duration;

use belay_tests::{Background, World, started};

use crate::percentile;

/// Prints the microseconds of each request on two kept connections, in turns: until its end, and until a stream's first line.
const CLIENT: &str = r#"import http.client, os, time
hosts = [http.client.HTTPSConnection(host, 8443) for host in ["b.test", "a.test"]]
def ask(host, path):
    start = time.perf_counter()
    host.request("GET", path, headers={"Authorization": "Bearer " + os.environ["API_KEY"]})
    response = host.getresponse()
    response.readline()
    took = time.perf_counter() - start
    response.read()
    return round(took * 1e6)
for _ in range(500): print(*[ask(host, path) for path in ["/", "/stream"] for host in hosts])"#;
const SERVER: &str = r#"import http.server, ssl, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
        time.sleep(0.02 if self.path == "/stream" else 0)
        self.wfile.write(b"0\r\n\r\n")
server, context = http.server.ThreadingHTTPServer(("", 8443), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("../tmp/server.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print("ready", flush=True)
server.serve_forever()"#;

pub(crate) fn run() {
    let mut world = World::for_containers(
        "echo '192.0.2.10 a.test b.test' > ../tmp/hosts; mount --bind ../tmp/hosts /etc/hosts",
    );
    world.sh("cd ../tmp; openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=server -keyout server.pem -out server.pem \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:a.test,DNS:b.test");
    world.set("SSL_CERT_FILE", world.path("tmp/server.pem").to_str().unwrap());
    world.set("API_KEY", &"k".repeat(40));
    let _server = Background(started(world.command("python3").args(["-c", SERVER])));
    world.run("sandbox create app --container . --secret API_KEY@a.test:8443 --allow b.test:8443");
    world.write("project/client.py", CLIENT);
    let printed = world.inside("app", "python3 client.py");
    let column = |index: usize| {
        let samples = printed
            .lines()
            .map(|line| Duration::from_micros(line.split(' ').nth(index).unwrap().parse().unwrap()));
        percentile(samples.collect(), 50).as_secs_f64() * 1e3
    };
    println!("| | Without a secret | With one | Ratio | Difference |\n|---|---|---|---|---|");
    for (what, index) in
        [("a request on a kept connection", 0), ("a stream's first line, 20 ms before its end", 2)]
    {
        let (plain, swapped) = (column(index), column(index + 1));
        println!(
            "| {what} | {plain:.2} ms | {swapped:.2} ms | {:.2} | {:+.2} ms |",
            swapped / plain,
            swapped - plain
        );
    }
}
