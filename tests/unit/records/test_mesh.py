from rankwise.records.mesh import MeshShape, name_ranks


def test_meshes_and_ranks_as_text():
    assert MeshShape.parse(" TP=2, Dp = 4 ") == MeshShape.parse("dp=4,tp=2")
    assert str(MeshShape.parse("tp=2,pp=3,dp=1")) == "tp=2,pp=3,dp=1"
    assert (name_ranks([1]), name_ranks([5, 0, 2, 1])) == ("rank 1", "ranks 0-2, 5")
