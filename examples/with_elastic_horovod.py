"""horovodrun -np 2 --min-np 1 --host-discovery-script HOSTS python examples/with_elastic_horovod.py

HOSTS is a script that prints the hosts in use, such as `echo localhost:2`.
"""

import horovod.torch as hvd
import task

import gradcomp

hvd.init()
model, method = task.Model(), gradcomp.PowerSGD()
optimizer = hvd.DistributedOptimizer(task.sgd(model), model.named_parameters(), compression=method)


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while state.epoch < task.EPOCHS:
        for batch in task.batches(hvd.rank(), hvd.size(), state.epoch):
            optimizer.zero_grad()
            model(*batch)["loss"].backward()
            optimizer.step()
        state.epoch += 1
        state.commit()  # the method's state too


train(hvd.elastic.TorchState(model, optimizer, epoch=0))
if hvd.rank() == 0:
    task.report(model, method)
