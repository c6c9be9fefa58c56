"""Submits a job, and takes each task's rollouts as soon as they have all ended."""

import asyncio

from rollfarm import AsyncClient

JOB = """
tasks:
  - {id: even, score: {type: answer, expected: 0}}
  - {id: odd, score: {type: answer, expected: 1}}
agent: {command: echo $((ROLLFARM_SAMPLE % 2))}
rollouts: 4
"""


async def main() -> None:
    async with AsyncClient() as farm:
        job = await farm.submit(JOB)
        # A trainer saves group.cursor with its checkpoint, and resumes with farm.groups(job.id, cursor=...).
        async for group in farm.groups(job):
            rows = sorted(group.results, key=lambda row: row.sample)
            print(rows[0].task_id, [row.reward for row in rows])


asyncio.run(main())
