def test_three_processes_train_while_a_fourth_joins_late_and_one_leaves_early(cluster):
    a, b, c = cluster.start("abc", settings={"codec": "int8"})
    cluster.await_rounds("abc")
    (d,) = cluster.start("d", settings={"codec": "int8"})
    cluster.await_rounds("abcd")
    cluster.leave_early(b)
    cluster.await_rounds("acd")
    cluster.leave(a, c, d)

    assert len({record.closer for record in cluster.log}) > 2
    assert ((cluster.model() > 1).sum(axis=1) == 4).all()
