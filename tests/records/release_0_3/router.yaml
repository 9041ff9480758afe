model: [tfidf, 'frozen:example/encoder']
data: tickets.csv
columns: {prompt: text, completion: team}
eval_data: {group: customer, size: 120}
teacher: teacher.py:answer
corrections: corrections.csv
precision: fp32
output: runs
