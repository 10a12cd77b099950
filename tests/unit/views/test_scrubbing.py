"""What an export removes from a text, and what it keeps."""

import json
from pathlib import Path
from urllib.parse import quote

import pytest

from distdebug.recording import environment
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.views.scrubbing import Context, Scrubber

TOKEN = "q7Zp0Lw83nVx5RtYk2Hd"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("url = 'postgres://me:hunter2hunt…", "url = 'postgres://me:[removed]…"),
        ("url = 'tcp://node1:2950…", "url = 'tcp://node1:2950…"),
        ("url = 'postgres://me:hunter2@db/x'", "url = 'postgres://me:[removed]@db/x'"),
        ('API_KEY = "abcdefgh12"', 'API_KEY = "[removed]"'),
        ("Authorization: Bearer abcdefghijklmnop1", "Authorization: Bearer [removed]"),
        ("--token=abcdefghijklmnop1 x", "--token=[removed] x"),
        (
            "-----BEGIN PRIVATE KEY-----\nAAAAAAAAAAAAAAAAAAAA\n-----END",
            "-----BEGIN PRIVATE KEY-----[removed]\n\n-----END",
        ),
        ('os.environ.setdefault("WANDB_API_KEY", "0123abcd")', 'os.environ.setdefault("WANDB_API_KEY", "[removed]")'),
        (f'wandb.login(relogin=True, key="{"a1" * 20}")', 'wandb.login(relogin=True, key="[removed]")'),
        ("/x?X-Amz-Signature=0123456789abcdef&a=1", "/x?X-Amz-Signature=[removed]&a=1"),
        (f"aws_secret_access_key = {'a/B1' * 10}", "aws_secret_access_key = [removed]"),
        (f"sk-proj-{'aB3' * 8}-x", "[removed]"),
        ('backend_token = "abcdefgh12"', 'backend_token = "[removed]"'),
        ('eos_token = "endoftext"; hf_tokenizer_for_t5_base("sk-learn-compatible-v2-model")', None),
        ("/home/ada/x /Users/ada", "~/x ~"),
        (f"'{TOKEN[:15]}…", "'[removed]…"),
        (
            'pad_token = "<|endoftext|>"; max_tokens=4096; token = next_token_of_batch_2(x); hf_hub_download_all_files',
            None,
        ),
    ],
)
def test_scrubbing(monkeypatch, text, kept):
    monkeypatch.setenv("ANY_NAME", TOKEN)
    assert Scrubber(None).text(text) == (kept or text)


def test_a_secret_from_before_a_restart_is_still_known():
    first, second = (environment.configured({}, {"MY_TOKEN": value}) for value in ("old-value", "new-value"))
    assert Scrubber(second, [first]).text("old-value, new-value") == "[removed], [removed]"


@pytest.mark.parametrize(
    ("code", "secret"),
    [
        ('password      = "{}"', "hunter2"),
        ('password: str = "{}"', "abc"),
        ('db_password: Optional[str]  =  "{}"', "correct horse battery"),
        ("SECRET_KEY = b'{}'", r"a\x00b"),
        ('connect(private_key="{}")', "abcdef"),
        ('load(passphrase=r"{}", mode="r")', "it's mine"),
        ('PRIVATE_KEY = """{}"""', "abcdef"),
        ('API_KEY = (\n    "{}"\n)', "abcdef"),
        ('config = {{"dbPassword": "{}", "user": "me"}}', r"a\"b"),
        ('os.environ["DB_PASS"] = "{}"', "pw"),
        ('os.getenv("HF_TOKEN") or "{}"', "abcdef"),
        ('assert password == "{}"', "abcdef"),
        ('huggingface_hub.login("{}")', "abcdef"),
        ('login("{}", add_to_git_credential=True)', "abcdef"),
        ('server.login("me", "{}")', "a b"),
        ('requests.get(url, auth=("me", "{}"))', "abcdef"),
        ('parser.add_argument("--password", type=str, default="{}")', "abcdef"),
        ('run(["tool", "--api-key", "{}"])', "a b"),
        ('os.system("tool db.password={} lr=1")', "hunter2"),
        ('user, password = "me", "{}"', "abcdef"),
        ("import os\n(self.api_key, url, n) = (b'{}', 'localhost', 3)  # mine", "a, b"),
        ('connect(\n    host, password="{}", port="1"\n)', "abcdef"),
        ('API_KEYS = [\n    "{0}",\n    "{0}", other,\n]', "q7Zp0Lw83"),
        ('passwords: list[str] = ["{}"]', "hunter2"),
        ('headers = {{"Authorization": "Basic {}"}}', "bWU6cHc="),
        ("!tool --password {} --fast", "swordfish"),
    ],
)
def test_a_secret_in_code_is_removed_and_nothing_else(code, secret):
    assert Scrubber(None).text(code.format(secret), is_code=True) == code.format("[removed]")


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("overrides: db.password={} lr=0.1", "pw1"),
        ("  passphrase: {}", "correct horse battery"),
        ("PASSWORD   = {}", "a b c"),
        ("  api_key .......... {}", "abcdef"),
        ("Namespace(lr=0.1, password='{}')", "a b"),
        ("Config(password={}, lr=0.1)", "swordfish"),
        (r'"{{\"password\": \"{}\"}}"', "swordfish"),
        ("python train.py --password '{}'", "a b"),
        ("GET /x?api_key={}&page=2", "abc123"),
    ],
)
def test_a_secret_in_a_log_is_removed_and_nothing_else(line, secret):
    assert Scrubber(None).text(line.format(secret)) == line.format("[removed]")


ORDINARY = '''
tokenizer = AutoTokenizer.from_pretrained("bert-base-uncased", token=os.environ["HF_TOKEN"], pad_token="<pad>")
out = generate(max_tokens=512, eos_token="endoftext", next_token="international", token=token, key="attention_mask")
rows = sorted(rows, key=lambda row: row["key"]); cache_key = "layer1.0.conv1.weight"; secret_dim = 64
def connect(password: str, api_key=None, private_key="~/.ssh/id_rsa", password_file="a.txt", forward_pass="first"):
    """password: The password to use."""
    password = getpass("Password: ") or input("Again: ")
    print("password:", password, "token:", token, f"password={password} x", "--password %s" % password)
    login(token=args.token); wandb.login(anonymous="allow"); login(os.getenv("HF_TOKEN"))
    return Client(password=password, api_key=f"{prefix}", secret="", credentials="account.json")
parser.add_argument("--password", "-p", help="--password is required"); names = ("password", "user")
secret_keys = ["password", "HF_TOKEN", "wandb"]; headers = {"Authorization": "Bearer " + token}
user, password = "me", None
'''
ORDINARY_LOG = """
usage: train.py [--password PASSWORD]
Authorization: Bearer required
error: argument --password: expected one argument
step 3 token: the, tokens=4096 token=17 password=None loss_per_token=0.123456789
  File "train.py", line 3, in main
    connect(password=pw, api_key=args.key)
  rank 0  train.py:3  connect(password=pw)
"""


def test_ordinary_code_and_logs_are_unchanged():
    assert Scrubber(None).text(ORDINARY, is_code=True) == ORDINARY
    assert Scrubber(None).text(ORDINARY_LOG) == ORDINARY_LOG
    recipe = {"kind": "script", "args": ["--key", "attention_mask", "--max_tokens", "512", "--pad-token=<pad>"]}
    assert Scrubber(None).event({"recipe": recipe}) == {"recipe": recipe}


def given(*args):
    return Scrubber.knowing(Context(events=[ev.RecipeAdded(ev.Recipe("script", "train.py", args))]))


@pytest.mark.parametrize("secret", ["pw1", "hunter2", "correct horse", 'it\'s "é" \\ 100%', "x7" * 60])
@pytest.mark.parametrize("arguments", ["--password\0{}", "--db-password={}", "+db.password={}"])
def test_an_argument_is_removed_however_it_is_printed(secret, arguments):
    forms = [secret, repr(secret), ascii(secret), repr(secret.encode()), json.dumps(secret), quote(secret)]
    splitters = ["\x1b[1;31m", "\x1b[K", "\x1b]0;title\x07", "\x1b(B", "\x9b0m", "\u202e"]
    forms += [between.join(secret) for it in splitters for between in (it, ascii(it)[1:-1])]
    forms += [f"'{secret[:79]}…"] * (len(secret) > 79)
    clean = given(*arguments.format(secret).split("\0")).whole("\n".join(forms))
    assert {line.lstrip("b").strip("'\"…") for line in clean.split("\n")} == {"[removed]"}


def test_only_the_line_with_a_secret_loses_its_colours():
    text = "\x1b[32mok\x1b[0m\n\x1b[33mpassword\x1b[0m=\x1b[32m'abc'\x1b[0m"
    assert Scrubber(None).text(text) == "\x1b[32mok\x1b[0m\npassword='[removed]'"


def test_a_password_that_is_a_word_spares_other_words_the_code_and_the_format():
    scrubber = given("--password", "script")
    assert scrubber.whole("script, scripts, my_script") == "[removed], scripts, my_script"
    source = scrubber.event({"event": "Source", "text": "torch.jit.script(f)  # script"})
    assert source["text"] == "torch.jit.script(f)  # [removed]"
    assert scrubber.event({"recipe": {"kind": "script"}}) == {"recipe": {"kind": "script"}}


def test_a_longer_word_is_removed_from_inside_others():
    assert (
        given("--password", "swordfish").whole("mysql -pswordfish run_swordfish") == "mysql -p[removed] run_[removed]"
    )


def test_what_the_start_of_a_long_log_gives_away_is_known():
    folder = Folder(Path())
    folder.log(1).write_text("passphrase: open sesame\n" + "step\n" * 100_000)
    assert Scrubber.knowing(Context(folder=folder, nproc=2)).whole("not open sesame") == "not [removed]"


def test_a_short_password_in_the_environment_is_known():
    configured = environment.configured({}, {"DB_PASSWORD": "ab1", "USE_PASSWORD": "yes"})
    assert Scrubber(configured).text("yes, a\x1b[1mb1 in lab1") == "yes, [removed] in lab1"
