# Even samples earn 1 and odd ones 0, under each scorer.
version: 1
name: stored
seed: 7
rollouts: 4
environment:
  workdir: /workspace
  env: {LANG: C.UTF-8}
  limits: {cpus: 1, memory: 512MiB, disk: 1GiB, processes: 64, output: 64KiB}
agent:
  command: /agent/run
  files: {/agent: {from: ./agent}}
  artifacts: [n.txt]
  wall_time: 10m
tasks:
  - id: script
    prompt: Write 42 to n.txt.
    metadata: {level: 1}
    score: {type: script, run: cmp n.txt expected.txt, files: {expected.txt: "42\n"}}
  - id: suite
    prompt: Write 42 to n.txt.
    score:
      type: suite
      files: {test_n.py: "def test_n(): assert int(open('n.txt').read()) == 42"}
  - id: function
    prompt: Write f, which returns 42.
    score: {type: function, entry_point: f, tests: assert f() == 42}
  - id: stdio
    prompt: Print 42.
    score: {type: stdio, language: python, cases: [{input: "", output: "42\n"}]}
  - id: answer
    prompt: Say 42.
    score: {type: answer, expected: "42"}
