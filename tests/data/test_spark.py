import pytest

from ftmagic import DataError
from tests.support.rows import chat, pairs, read

pytestmark = pytest.mark.full_stack

PAIRS = [("a", "007"), ("b", "NA"), ("c", "")]
COLUMNS = {"prompt": "the.text", "completion": "team"}


@pytest.fixture
def tickets(spark, monkeypatch):
    frame = spark.sql(
        "SELECT * FROM VALUES ('a', '007', X'00'), ('b', 'NA', X'01'), ('c', NULL, X'02') "
        "AS t(`the.text`, team, photo)"
    )
    # As on serverless compute.
    monkeypatch.setattr(type(frame), "rdd", property(lambda self: pytest.fail("an RDD was used")))
    return frame


def test_a_dataframe_is_read_without_rdds_and_without_its_other_columns(tickets):
    from pyspark.sql.functions import raise_error

    costly = tickets.repartition(1).withColumn("costly", raise_error("this column was computed"))
    assert sorted(pairs(costly, columns=COLUMNS)) == PAIRS
    assert read(costly, columns=COLUMNS)[1].unused_columns == ["photo", "costly"]
    assert pairs(tickets, columns=COLUMNS, limit=2) == PAIRS[:2]
    with pytest.raises(DataError, match=r"`the\.text`, `team` and `photo`"):
        read(tickets)


def test_a_table_by_its_three_part_name_and_as_parquet(tickets, tmp_path):
    tickets.write.saveAsTable("default.tickets")
    assert sorted(pairs("table:spark_catalog.default.tickets", columns=COLUMNS)) == PAIRS
    tickets.repartition(2).write.parquet(str(tmp_path / "written"))
    assert sorted(pairs("written", columns=COLUMNS)) == PAIRS


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("name", ["default.absent", "(SELECT 'a' AS text)"])
def test_a_name_that_is_no_table_is_refused_and_never_run(name):
    with pytest.raises(DataError, match="Spark could not read"):
        read(f"table:{name}")


def test_conversations_in_structs(spark):
    frame = spark.sql(
        "SELECT array(named_struct('role', 'user', 'content', 'a'), "
        "named_struct('role', 'assistant', 'content', 'b')) AS messages"
    )
    assert read(frame)[0] == [{"messages": chat("a", "b")}]


def test_a_large_table_is_sampled_or_streamed(spark, monkeypatch):
    frame = spark.range(60).selectExpr(
        "string(id % 40) AS prompt", "float(id % 40 / 10) AS completion"
    )
    whole = pairs(frame)
    monkeypatch.setattr("ftmagic.data.readers.objects.MOST_COLLECTED", 12)
    to_arrow, collected = type(frame).toArrow, []
    monkeypatch.setattr(
        type(frame), "toArrow", lambda it: collected.append(len(rows := to_arrow(it))) or rows
    )
    assert pairs(frame) == whole
    rows, summary = read(frame, sample=10)
    assert (len(rows), summary.sampled_from, max(collected)) == (10, 60, 13)
    assert pairs(frame.repartition(3), sample=10) == pairs(frame, sample=10) != whole[:10]
    odd = frame.toDF("ticket.text", "the `team`")
    assert pairs(odd, columns={"prompt": "ticket.text", "completion": "the `team`"}) == whole
