from django.db import migrations


class Migration(migrations.Migration):
    """Named as the engine's newest, so that `migrate --check` and `showmigrations` see that it is pending."""
