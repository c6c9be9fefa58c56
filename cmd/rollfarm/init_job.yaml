# rollfarm run job.yaml --out results   runs this job, and resumes it after any interruption
# rollfarm results results              prints mean reward, pass@k and verdicts
# rollfarm check job.yaml               tries cheats on the tasks
name: my-job

# environment:
#   image: python:3.12-slim        # by default, Debian with bash, python3 and pytest
#   setup: [pip install numpy]     # runs once, before the snapshot

tasks:                             # or a dataset's file, such as HumanEval.jsonl.gz
  - id: sum
    prompt: Write the sum of the numbers in numbers.txt to sum.txt.
    files: {numbers.txt: "17\n25\n"}       # the agent sees these
    solution: echo 42 > sum.txt            # what `agent: oracle` runs
    score:
      type: script                         # exit status 0 is reward 1
      run: cmp sum.txt expected.txt
      files: {expected.txt: "42\n"}        # the agent never sees these

agent:
  command: python3 -c 'print(sum(map(int, open("numbers.txt"))))' > sum.txt
  # In place of command, one of:
  # model: {url: "http://localhost:8000/v1", name: MODEL}
  # samples: samples.jsonl         # rows of task_id and completion

rollouts: 4                        # for each task
