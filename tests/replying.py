from http.server import BaseHTTPRequestHandler


class Replying(BaseHTTPRequestHandler):
    """For stand-in servers that answer GET and HEAD."""

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
