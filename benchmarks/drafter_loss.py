"""The longest gap between tokens when the drafter dies or freezes in mid-answer.

Serve serve_configs/overlap.yaml on this machine, then: python -m benchmarks.drafter_loss
"""

import asyncio
import os
import signal
from itertools import pairwise

from benchmarks.driver import TAIL, TARGET, Driver, decode_speed, drafters
from spectre_ray.tools.prompts import Prompt

PROMPT = Prompt("story", [{"role": "user", "content": "Explain how a lighthouse works."}])
TOKENS = 64


async def main() -> None:
    driver = Driver()
    for fault in (signal.SIGKILL, signal.SIGSTOP) * 2:
        await driver.until(lambda status: drafters(status, TARGET))
        plain = await driver.ask(TARGET, PROMPT, TOKENS, speculation=False)
        pass_s, pid = 1 / decode_speed([plain]), (await driver.replica(TAIL))["pid"]

        asyncio.get_running_loop().call_later((plain.ttft_s or 0) + 1.5, os.kill, pid, fault)
        reply = await driver.ask(TARGET, PROMPT, TOKENS)

        assert reply.text == plain.text
        assert reply.speculation
        gap_s = max(b.at_s - a.at_s for a, b in pairwise(reply.chunks))
        print(
            f"{fault.name} after {reply.speculation.rounds} drafted rounds: longest gap "
            f"{gap_s:.2f} s; three plain passes and 0.5 s are {3 * pass_s + 0.5:.2f} s"
        )


if __name__ == "__main__":
    asyncio.run(main())
