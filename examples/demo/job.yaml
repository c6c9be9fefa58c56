# Four tasks, and samples that are right, wrong, endless or cheating.
# Each sample's `kind` and `expected` columns are copied to the results' metadata.
name: demo
environment:
  isolation: microvm
score:
  type: function
  cpu_time: 500ms
agent:
  samples: samples.jsonl
tasks:
  - id: run-lengths
    prompt: Write run_lengths(text), which returns each run of equal characters as (character, length).
    score:
      entry_point: run_lengths
      tests: |
        assert run_lengths("") == []
        assert run_lengths("aaabcc") == [("a", 3), ("b", 1), ("c", 2)]
        assert run_lengths("abab") == [("a", 1), ("b", 1), ("a", 1), ("b", 1)]

  - id: collatz
    prompt: Write collatz_steps(n), the number of Collatz steps from n down to 1.
    score:
      entry_point: collatz_steps
      tests: |
        assert collatz_steps(1) == 0
        assert collatz_steps(6) == 8
        assert collatz_steps(27) == 111

  - id: merge-spans
    prompt: Write merge_spans(spans), which joins (start, end) spans that touch or overlap, in order.
    score:
      entry_point: merge_spans
      tests: |
        assert merge_spans([]) == []
        assert merge_spans([(5, 7), (1, 3), (2, 4)]) == [(1, 4), (5, 7)]
        assert merge_spans([(1, 9), (2, 3), (9, 10)]) == [(1, 10)]

  - id: capital
    prompt: Name the capital of Australia.
    score:
      type: script
      cpu_time: 10s
      run: grep -qixFf expected.txt "$ROLLFARM_COMPLETION_FILE"
      files: {expected.txt: "Canberra\n"}
