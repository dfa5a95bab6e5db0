from two_ranks import on_two_ranks


def show(mesh):
    mesh._unflatten("tp", (1, 2), ("outer", "inner"))


if __name__ == "__main__":
    on_two_ranks(show)
