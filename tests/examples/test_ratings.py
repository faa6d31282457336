"""The recommender example reads its table however it was saved."""

import runpy

import pytest
from shared_folder import ROOT

read_ratings = runpy.run_path(str(ROOT / "examples/pserver_recommender.py"))["read_ratings"]
RATINGS = [(user, 1000 + user, user / 2) for user in range(10)]


@pytest.fixture
def read(tmp_path):
    def read(header, row):
        lines = [header, *(row.format(*rating) for rating in RATINGS)]
        (path := tmp_path / "ratings").write_text("\n".join(lines), "utf-8")
        return read_ratings(path).tolist()

    return read


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("userId,movieId,rating,timestamp", "{},{},{},964982703"),
        ("\ufeffMy ratings\n\nUSERID , MOVIEID , RATING\r", " {} , {} , {} \r\n,,"),
        ('"Rating";"User ID";"movie_id"', '"{2}";{0}.0;{1}'),
        ("\tuser id\tmovie id\trating", "x\t{}\t{}\t{}"),
        ("userId\t\tmovieId\trating", "{}\t\t\t{}\t{}"),
        ("  userId  movieId  rating", "{:8}{:9}{:8}"),
        ("UserID::MovieID::Rating", "{}::{}::{}"),
        ("userId | movieId | rating", "{} | {} | {}"),
    ],
)
def test_any_case_separator_and_spacing(read, header, row):
    assert read(header, row) == RATINGS


def test_a_decimal_comma(read):
    assert read("userId;movieId;rating", "1;2;4,5") == [(1, 2, 4.5)] * 10


@pytest.mark.parametrize(
    ("header", "row", "complaint"),
    [
        ("user,film,stars", "{},{},{}", "expected a header that names each of userId"),
        ("userId,movieId,rating,Rating", "{},{},{},1", "expected a header .* once"),
        ("userId,movieId,rating", "{},{},4,5", "line 2: expected 3 cells"),
        ("Title\nuserId,movieId,rating", "{},{}", "line 3: expected 3 cells"),
        ("userId;movieId;rating", "1.000;{1};{2}", "line 2: .* two ids"),
        ("userId,movieId,rating", "{},{},nan", "line 2: .* a rating from 0 to 100"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(read, header, row, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(header, row)
