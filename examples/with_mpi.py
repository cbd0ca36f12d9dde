"""mpirun -np 2 python examples/with_mpi.py"""

import task

import gradcomp

transport = gradcomp.transports.MPI()
model, method = task.Model(), gradcomp.PowerSGD()
optimizer = gradcomp.DistributedOptimizer(task.sgd(model), method, transport)

for epoch in range(task.EPOCHS):
    for batch in task.batches(transport.rank, transport.size, epoch):
        optimizer.zero_grad()
        model(*batch)["loss"].backward()
        optimizer.step()

if transport.rank == 0:
    task.report(model, method)
