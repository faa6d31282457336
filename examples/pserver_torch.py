"""Train a PyTorch model through the parameter server, which keeps the weights and runs Adam."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from plait import pserver

TRAINERS, STEPS = 2, 300


def train(addresses: list[str], rank: int) -> float:
    """Learn which points lie inside a circle, and return the accuracy on new ones."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    torch.manual_seed(1 + rank)

    def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
        points = torch.randn(size, 2)
        return points, (points.norm(dim=1) < 1.2).long()

    with pserver.connect(addresses, rank) as client:
        tables = {
            client.dense(name, parameter.detach(), "adam", lr=0.02): parameter
            for name, parameter in model.named_parameters()
        }
        for _ in range(STEPS):
            points, labels = batch(64)
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(points), labels).backward()
            gradients = {table: parameter.grad for table, parameter in tables.items()}
            for table, weights in client.exchange(gradients, dict.fromkeys(tables)).items():
                tables[table].data = torch.from_numpy(weights)
    points, labels = batch(2000)
    return (model(points).argmax(1) == labels).float().mean().item()


def main() -> None:
    with (
        pserver.start(num_gradient_servers=TRAINERS) as server,
        ProcessPoolExecutor(TRAINERS, get_context("spawn")) as pool,
    ):
        accuracies = pool.map(train, [server.addresses] * TRAINERS, range(TRAINERS))
        for rank, accuracy in enumerate(accuracies):
            print(f"Accuracy of rank {rank}: {accuracy:.3f}")


if __name__ == "__main__":
    main()
