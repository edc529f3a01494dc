# TEMPORARY: the whole file.
from rudac.lower.passes.disjoint_sets import DisjointSets, T


class Groups(DisjointSets[T]):
    def __getitem__(self, member: T) -> T:
        return self.find(member)

    def join(self, first: T, second: T) -> None:
        self.union(first, second)
