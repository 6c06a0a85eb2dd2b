"""Steps that several tests of the dashboard take."""

from playwright.sync_api import expect

PHONE = {"width": 340, "height": 700}


def catalogue(page):
    return page.get_by_role("list", name="Catalogue").locator("> li")


def row_of(page, model):
    return catalogue(page).filter(has=page.get_by_text(model.rpartition("/")[2], exact=True))


def open_model(page, model):
    row = row_of(page, model)
    row.locator(".summary").click()
    expect(row.locator(".details")).to_be_visible()
    return row


def answer(page, button, *said):
    """Presses a button of the question, which must say each of `said`."""
    dialog = page.get_by_role("dialog")
    for words in said:
        expect(dialog).to_contain_text(words)
    dialog.get_by_role("button", name=button).click()
    expect(dialog).to_be_hidden()


def overflows(page):
    return page.locator("html, main, dialog, .notices").evaluate_all(
        "all => all.some(it => it.scrollWidth > it.clientWidth)"
    )
