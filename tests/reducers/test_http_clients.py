"""Each child makes its own HTTP connections."""

import pytest

pytestmark = pytest.mark.no_torch

SERVER = """
    import http.server, threading
    class Ports(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # which keeps a connection alive
        def do_GET(self):
            body = str(self.client_address[1]).encode()
            self.send_response(200), self.send_header("Content-Length", len(body)), self.end_headers()
            self.wfile.write(body)
        def log_message(self, *args): pass
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ports)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
"""
CHECK = """
    try:
        own = port()
        assert own == port() and own not in (in_prepared_child(port), in_child(port))
    finally:
        server.shutdown(), server.server_close()
"""


def test_urllib3(notebook):
    notebook.run(SERVER)
    notebook.run("""
        import urllib3
        client = urllib3.PoolManager(block=True)
        def port(): return client.request("GET", url).data
    """)
    notebook.run(CHECK)


@pytest.mark.ecosystem
def test_boto3(notebook):
    notebook.run(SERVER)
    notebook.run("""
        from unittest import mock
        with mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"):
            import boto3, botocore.config
            client = boto3.client(
                "s3", "us-east-1", endpoint_url=url, config=botocore.config.Config(proxies={}),
                aws_access_key_id="dummy", aws_secret_access_key="dummy",
            )
        def port(): return client.get_object(Bucket="notes", Key="one")["Body"].read()
    """)
    notebook.run(CHECK)
