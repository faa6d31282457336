import plait.dynet as dy

pc = dy.ParameterCollection()
words, lstm = pc.add_lookup_parameters((100, 16)), dy.LSTMBuilder(1, 16, 32, pc)
output, trainer = pc.add_parameters((3, 32)), dy.AdamTrainer(pc)

dy.renew_cg()
state = lstm.initial_state().transduce([words[4], words[7]])[-1]
dy.pickneglogsoftmax(output * state, 2).backward()
trainer.update()
pc.save("tagger.model")

import plait


def tag(sentence):
    dy.renew_cg()
    state, tags = lstm.initial_state(), []
    for word in sentence:
        state = state.add_input(words[word])
        tags.append((output * state.output()).npvalue().argmax())
    return tags


tagged = plait.map(tag, [[4, 7], [1, 2, 3]], threads=2)
