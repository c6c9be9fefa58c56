# Start an OpenAI-compatible server, put its URL and its model's name below, and then:
#   rollfarm run examples/model/job.yaml --out out/model
name: model
tasks:
  # Scorers of text get one reply.
  - id: product
    prompt: What is 12 times 12? End with the number.
    solution: "144"
    score: {type: answer, expected: "144"}
  - id: double
    prompt: Write a Python function double(x) that returns twice x.
    solution: "def double(x): return 2 * x"
    score: {type: function, entry_point: double, tests: "assert double(21) == 42 and double(-1) == -2"}
  # Scorers of files give the model a shell, and tools to read and write.
  - id: sum
    prompt: Write the sum of the numbers in numbers.txt to sum.txt.
    files: {numbers.txt: "17\n25\n"}
    solution: echo 42 > sum.txt
    score: {type: script, run: "grep -qsx 42 sum.txt"}
agent:
  model:
    url: http://localhost:8000/v1
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    temperature: 0.7
    max_tokens: 128
    max_turns: 5
    concurrency: 4
rollouts: 2
