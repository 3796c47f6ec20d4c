"""A real nginx on loopback, which signs people in with a password and names them to Corral."""

import contextlib
import os
import tempfile
from pathlib import Path
from string import Template

import httpx

from harness.processes import Process, free_port, wait_until
from harness.programs import program

PASSWORD = "a password"

SITE = Template("""
server {
    listen $listen;
    client_max_body_size 64m;
    proxy_http_version 1.1;
    proxy_buffering off;
    proxy_read_timeout 1h;

    # Programs bring a key of their own.
    location /v1/ {
        proxy_pass $gateway;
        proxy_set_header Host $http_host;
    }

    # People sign in here. Their user name is their e-mail address.
    location / {
        auth_basic Corral;
        auth_basic_user_file $users;
        proxy_pass $gateway;
        proxy_set_header Host $http_host;
        proxy_set_header Authorization "";
        proxy_set_header X-Corral-Proxy-Key $proxy_key;
        proxy_set_header X-Forwarded-Email $remote_user;
    }
}
""")
_TEMPORARY = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"


@contextlib.contextmanager
def nginx(gateway, proxy_key, *addresses):
    """Yield the URL of an nginx in front of `gateway`. Each of these people has `PASSWORD`."""
    binary = program("nginx", f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    listen = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        users, config = Path(folder, "users"), Path(folder, "nginx.conf")
        users.write_text("".join(f"{address}:{{PLAIN}}{PASSWORD}\n" for address in addresses))
        site = SITE.safe_substitute(
            listen=listen, gateway=gateway, users=users, proxy_key=proxy_key
        )
        paths = "".join(f"{kind}_temp_path {folder}/{kind};\n" for kind in _TEMPORARY)
        config.write_text(
            f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
            f"http {{ access_log off;\n{paths}{site}}}\n"
        )
        with Process("-c", config, "-e", "stderr", program=[binary]) as process:

            def answers():
                assert process.popen.poll() is None, process.output
                return httpx.get(f"http://{listen}/", trust_env=False).status_code == 401

            wait_until(answers)
            yield f"http://{listen}"
