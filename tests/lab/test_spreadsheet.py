import pytest

from rgpr_lab.data import spreadsheet

CLEAN = "größe,Sale Price,age\n1.5,1200.25,-3\n0.25,980,4e2\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1200", "1.200").encode(),
    "quoted decimal commas": b'a,Sale Price,b\n"1,5","1200,25",-3\n"0,25",980,400\n',
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "title rows": f"sep=;\nHouses, 2026;;\n\n{GERMAN}".encode(),
    "blank rows and columns": CLEAN.replace("\n", ",\n\n,,,\n").encode(),
    "loose header": CLEAN.replace("Sale Price", "  SALE\xa0 price ").encode(),
    "typographic minus": CLEAN.replace("-", "−").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_clean_files_numbers(form, tmp_path):
    (tmp_path / "table.csv").write_bytes(SAVED[form])
    values = spreadsheet.read(tmp_path / "table.csv", "sale price")
    assert values.tolist() == [[1.5, -3, 1200.25], [0.25, 400, 980]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,town,y\n1,Ulm,2\n3,Bonn,4", "row 2, column 'town' holds 'Ulm'"),
        ("x,z,y\n\n1,,2\n3,4,5\n3,4,5", "row 3, column 'z' is empty"),
        ("x,y\n1,2\n3,NaN", "row 3, column 'y' is empty"),
        ("x,y\n1,2\n3,1e999", "row 3, column 'y' holds 'inf'"),
        ("x,y\n1,2\n1,2\n3,4,5", "row 4 has a value in column 3, which has no name"),
        ("x,z,y\n1,2,3\n4,5", "row 3 has 2 cell.*cut short"),
        ("x;y\n1,234;2\n3;4", "row 2, column 'x' holds '1,234', which could be decimals or thous"),
        ("x;y\n1,5;2\n3;4.5", "row 3, column 'y' holds '4.5' but row 2, column 'x' holds '1,5'"),
        ("1,2\n3,4", "put a row of column names above it"),
        ("x,yy\n1,2", "no column 'y'. Did you mean 'yy'"),
        ("Y,y\n1,2", "2 columns are called 'y'"),
        ("y\n1\n2", "two or more columns"),
        ("", "header row"),
        ("PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_what_cannot_be_read_is_named(text, message, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        spreadsheet.read(tmp_path / "table.csv", "y")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_whose_only_odd_sign_is_a_minus_is_not_taken_for_another_encoding(
    encoding, tmp_path
):
    (tmp_path / "t.csv").write_text("a,b\n−808,0.11\n−43,0.24\n", encoding=encoding)
    assert spreadsheet.read(tmp_path / "t.csv").tolist() == [[-808, 0.11], [-43, 0.24]]
