"""The script reaches its own processes, and no other service. All servers here are the tests' own, on loopback."""

import select
import socket

import pytest

from rankwise.sandbox.network import OFFLINE

KEPT_FROM = "after audit had kept it from"


@pytest.mark.parametrize(
    "code",
    [
        "socket.create_connection(('127.0.0.1', PORT))",
        "socket.create_connection(('localhost', PORT))",
        "socket.socket().connect(('0.0.0.0', PORT))",
        "socket.socket(socket.AF_INET6).connect(('::ffff:127.0.0.1', PORT))",
        "socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', PORT))",
        "own = socket.create_server(('127.0.0.2', PORT)); socket.create_connection(('127.0.0.1', PORT))",
        "subprocess.run(['bash', '-c', 'echo x > /dev/tcp/127.0.0.1/PORT'], check=True)",
    ],
)
def test_another_programs_port_is_refused(project, server, code):
    port = str(server.getsockname()[1])
    errors = project.refusal(project.start(project.code(code.replace("PORT", port))))
    assert (KEPT_FROM in errors, f":{port}." in errors) == (True, True)
    assert select.select([server], [], [], 0)[0] == []


@pytest.mark.parametrize("call", ["sendto(b'x', {})", "sendmsg([b'x'], [], 0, {})", "connect({})"])
@pytest.mark.parametrize("kind", ["udp", "path", "link", "abstract"])
def test_datagrams_and_unix_sockets_are_refused(project, kind, call):
    family = socket.AF_INET if kind == "udp" else socket.AF_UNIX
    path = str(project.root / "service")
    (project.folder / "link").symlink_to(path)
    with socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as service:
        service.bind({"udp": ("127.0.0.1", 0), "abstract": f"\0{path}"}.get(kind, path))
        address = "link" if kind == "link" else service.getsockname()
        code = f"socket.socket({family}, socket.SOCK_DGRAM).{call.format(repr(address))}"
        assert KEPT_FROM in project.refusal(project.start(project.code(code)))
        assert select.select([service], [], [], 0)[0] == []


def test_the_scripts_own_sockets_answer(project):
    code = """
        addresses = [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "own"), (socket.AF_UNIX, f"\\0{os.getcwd()}")]
        for family, address in addresses:
            with socket.socket(family) as listener:
                listener.bind(address); listener.listen()
                accepted = []
                for _ in range(2):
                    client = socket.socket(family); client.connect(listener.getsockname()); client.sendmsg([b"x"])
                    accepted += [client, listener.accept()[0]]
                    assert accepted[-1].recv(1) == b"x"
        one, other = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        one.bind(("127.0.0.1", 0)); other.sendto(b"x", one.getsockname()); one.sendto(*one.recvfrom(1))
        print(other.recv(1))"""
    before, result = project.state(), project.run(project.code(code))
    assert (result["outputs"], result["notes"], project.state()) == ([["b'x'"]], [], before)


def test_a_port_on_which_nobody_listens_excuses_nothing(project):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = project.start(project.code(f"socket.create_connection({unused.getsockname()})"))
        assert ("ConnectionRefusedError" in run.communicate()[1], run.returncode) == (True, 1)


def test_the_option_lets_the_script_through_and_still_keeps_the_files(project, server):
    before = project.state()
    code = f"socket.create_connection({server.getsockname()}).send(b'x'); os.remove('best.pt')"
    result = project.run("--allow-network", project.code(code), f"env | grep -c ^{next(iter(OFFLINE))} || true")
    assert (server.accept()[0].recv(1), result["outputs"][1], project.state()) == (b"x", ["0"], before)


@pytest.mark.parametrize(("given", "seen"), [("online", "offline"), ("disabled", "disabled")])
def test_wandb_goes_offline(project, given, seen):
    project.environment["WANDB_MODE"] = given
    assert project.run("echo $WANDB_MODE")["outputs"] == [[seen]]


def test_a_cached_model_loads_and_another_asks_for_a_download(project, server):
    endpoint = project.environment["HF_ENDPOINT"] = "http://{}:{}".format(*server.getsockname())
    cached = project.root / "home/.cache/huggingface/hub/models--me--cached"
    for name, text in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/config.json": "{}"}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    code = "import huggingface_hub; print(open(huggingface_hub.hf_hub_download('me/{}', 'config.json')).read())"
    result = project.run(project.code(code.format("cached")))
    assert (result["outputs"], result["notes"]) == ([["{}"]], [])
    assert f"{KEPT_FROM} {endpoint}" in project.refusal(project.start(project.code(code.format("other"))))
    assert select.select([server], [], [], 0)[0] == []
