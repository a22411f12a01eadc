"""Ask a server for drafts, and count how many it accepts."""

from tests.engine.running import serve
from tests.support.tiny._reciting import SEQUENCE

REPLY_TOKENS = 48


def mtp(drafts):
    return {"method": "mtp", "num_speculative_tokens": drafts}


def first_draft_acceptance(model, folder, speculative_config, **arguments):
    with serve(model, folder, speculative_config=speculative_config, **arguments) as server:
        return acceptance_on(server)


def acceptance_on(server):
    """The share of first drafts that were accepted, while one user and then four have the sequence recited."""
    for lengths in ([24], [16, 33, 50, 75]):
        reply = server.client.completions.create(
            model=server.model,
            prompt=[SEQUENCE[:length] for length in lengths],
            temperature=0,
            max_tokens=REPLY_TOKENS,
            extra_body={"return_token_ids": True},
        )
        assert [choice.token_ids for choice in reply.choices] == [SEQUENCE[n:][:REPLY_TOKENS] for n in lengths]
    drafts = server.metric("vllm:spec_decode_num_drafts_total")
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="0")
    print(f"Accepted {accepted:.0f} of {drafts:.0f} first drafts")
    assert drafts >= 40
    return accepted / drafts
