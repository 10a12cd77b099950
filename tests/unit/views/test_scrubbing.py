"""What an export removes from a text, and what it keeps."""

import pytest

from distdebug.recording import environment
from distdebug.views.scrubbing import Scrubber

TOKEN = "q7Zp0Lw83nVx5RtYk2Hd"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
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
