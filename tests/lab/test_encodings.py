"""A table keeps its letters, however it was saved."""

from unicodedata import normalize

import pytest

from rgpr_lab.data.table.dataset import OwnTable

TABLES = {  # the header, and some towns
    "cp1250": ("miasto;powierzchnia;cena", ["Łódź", "Gdańsk", "Częstochowa"]),
    "cp1251": ("город;площадь;цена", ["Москва", "Казань", "Тверь"]),
    "cp1252": ("Stadt;Fläche;Größe", ["Ulm", "Bonn", "Kiel"]),
    "cp1253": ("πόλη;εμβαδόν;τιμή", ["Αθήνα", "Πάτρα", "Λάρισα"]),
    "cp932": ("都市;面積;価格", ["東京", "大阪", "さいたま市"]),
    "cp949": ("도시;면적;가격", ["서울", "부산", "인천"]),
    "gbk": ("城市;面积;价格", ["北京", "上海", "广州"]),
    "big5": ("城市;面積;價格", ["臺北", "高雄", "新竹"]),
}


def text(header, towns, rows=60):
    lines = [
        f"{towns[row % len(towns)]};{40 + row * 7 % 50};{row * 31 % 97}" for row in range(rows)
    ]
    return "\r\n".join([header, *lines])


@pytest.mark.parametrize("encoding", TABLES)
def test_a_table_in_a_code_page_is_read_as_in_utf_8(encoding, tmp_path):
    header, towns = TABLES[encoding]
    (tmp_path / "a.csv").write_bytes(text(header, towns).encode(encoding))
    table = OwnTable(tmp_path / "a.csv", header.split(";")[-1])
    assert all(town.casefold() in str(table) for town in towns)
    for each in (encoding, "utf-8"):  # one row is too little to detect a code page from
        (tmp_path / "b.csv").write_bytes(text(header, towns, 1).encode(each))
        assert table.new_rows(tmp_path / "b.csv").notes == [""]


def test_a_letter_far_down_a_long_file_is_found(tmp_path):
    content = text("town;area;price", ["Ulm", "Bonn"], 30_000) + "\r\nMünchen;50;9"
    (tmp_path / "a.csv").write_bytes(content.encode("cp1252"))
    assert "münchen" in str(OwnTable(tmp_path / "a.csv"))


def test_the_encoding_is_said_also_in_errors_and_another_can_be_named(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes(text("miestas;plotas;vertė", ["Klaipėda", "Panevėžys"]).encode("cp1257"))
    with pytest.raises(ValueError, match=r"no column 'vertė'.*Windows-125\d.*parameter encoding"):
        OwnTable(path, "vertė")
    assert "encoding Windows-1257" in str(OwnTable(path, "vertė", "cp1257"))
    with pytest.raises(ValueError, match="Unknown encoding 'baltic'"):
        OwnTable(path, "vertė", "baltic")


def test_an_accent_is_the_same_as_one_character_and_as_two(tmp_path):
    content = text("spécialité;poids;coût", ["pâte", "pâté", "crème"])
    for form in ("NFC", "NFD"):
        (tmp_path / f"{form}.csv").write_text(normalize(form, content), "utf-8")
    table = OwnTable(tmp_path / "NFC.csv", normalize("NFD", "coût"))
    composed, decomposed = (table.new_rows(tmp_path / f"{form}.csv") for form in ("NFC", "NFD"))
    assert decomposed.inputs.equal(composed.inputs)
    assert not any(decomposed.notes)
