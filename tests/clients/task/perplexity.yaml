task: mill_perplexity
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: question
metric_list:
  - {metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}
