# The HH → 4b background: mix the three-tag data, and reweight them to the four-tag data in the sidebands.
#   abcdnn run configs/hh4b.yaml -o out
samples:
  data:
    files: [../data/fourb/qcd_4tag.root]
  three_tag:  # without this sample the data are mixed with themselves, and far more of a signal survives
    files: [../data/fourb/qcd_3tag.root]
    role: recipients
  loose:  # four loose tags and no medium one: mixed with itself, and compared in the signal window too
    files: [../data/fourb/qcd_loose.root]
    role: validation
  hh:
    files: [../data/fourb/hh_4tag.root]
    role: signal
    scale: 0.1
processor: ../processors/hh4b.py:HH4b
features:  # the first is fitted
  score: {bins: 20, range: [0, 1], label: Classifier score}
  m4j: {label: '$m_{4j}$ [GeV]'}
  pt1: {label: 'First jet $p_T$ [GeV]'}
  pt4j: {label: '$p_T^{4j}$ [GeV]'}
method:
  name: mixing
  signal_region: {m1: [90, 150], m2: [80, 140]}  # blind; the rest is the mass control region
  classifier: {inputs: [m1, m2, m4j, pt1, pt4, ht, deta]}
seed: 0
